//! What Ingot's own kernels cannot show: that faults are caught, and that results are the PTX ISA's.

mod arithmetic;
mod faults;
mod products;

use crate::global::{self, Global, Side};
use crate::kernel::Kernel;
use crate::launch::Launch;

const SHARED_BYTES: u32 = 16 << 10;

/// Runs `body` with `%data` pointing at a copy of `data`, `%thread` and `%block` set, and dynamic shared memory
/// at `%shared`. Gives the data afterwards, or the fault.
fn run(body: &str, blocks: u32, threads: u32, data: &[u32]) -> Result<Vec<u32>, String> {
    let text = format!(
        ".extern .shared .align 1024 .b8 dynamic[];
        .entry example(.param .u64 data) {{
        .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>, %thread, %block, %shared; .reg .b64 %rd<4>, %data;
        ld.param.u64 %data, [data]; mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %shared, dynamic;
        {body} }}"
    );
    let address = upload(&Vec::from_iter(data.iter().flat_map(|word| word.to_le_bytes())));
    let launch = |kernel| Launch {
        kernel,
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        cluster: 1,
        shared_bytes: SHARED_BYTES,
        parameters: address.to_le_bytes().into(),
    };
    Kernel::load(&text)
        .and_then(|mut kernels| launch(kernels.remove(0)).run())
        .map_err(|error| format!("{error:#}"))?;
    let bytes = Global::now().bytes(address, 4 * data.len()).unwrap().to_vec();
    Ok(bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
}

fn upload(bytes: &[u8]) -> u64 {
    let address = global::allocate(bytes.len(), Side::Device).unwrap();
    Global::now().bytes(address, bytes.len()).unwrap().copy_from_slice(bytes);
    address
}
