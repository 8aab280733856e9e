//! Reads a cubin, which is a 64-bit ELF file.

/// The type of the sections that hold NVIDIA's attributes.
const CUDA_INFO: usize = 0x7000_0000;
/// An attribute of this format has a length and then that many bytes. The others have only a 16-bit value.
const SIZED: u8 = 4;
/// Its bytes are a function's symbol, and then the count.
const REGISTER_COUNT: u8 = 0x2f;

/// The registers of each thread of the cubin's kernel. ptxas's report has them too, but NVRTC gives no report
/// when it answers from its own cache.
pub fn registers(cubin: &[u8]) -> Option<usize> {
    if !cubin.starts_with(b"\x7fELF") {
        return None;
    }
    let (table, stride, count) = (number(cubin, 0x28, 8)?, number(cubin, 0x3a, 2)?, number(cubin, 0x3c, 2)?);
    let attributes = |header: &[u8]| {
        let bytes = cubin.get(number(header, 0x18, 8)?..)?.get(..number(header, 0x20, 8)?);
        bytes.filter(|_| number(header, 4, 4) == Some(CUDA_INFO))
    };
    let headers = cubin.get(table..)?.chunks(stride.max(1)).take(count);
    headers.filter_map(attributes).flat_map(register_counts).max()
}

/// One for each function that the section describes.
fn register_counts(mut attributes: &[u8]) -> Vec<usize> {
    let mut counts = Vec::new();
    while let &[format, kind, low, high, ref rest @ ..] = attributes {
        let length = if format == SIZED { u16::from_le_bytes([low, high]).into() } else { 0 };
        counts.extend(number(rest, 4, 4).filter(|_| (format, kind) == (SIZED, REGISTER_COUNT)));
        attributes = rest.get(length..).unwrap_or_default();
    }
    counts
}

fn number(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    Some(bytes.get(at..at + width)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
}
