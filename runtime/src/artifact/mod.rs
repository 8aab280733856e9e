//! A compiled model in one file, without its weights.
//!
//! The file is the line `ingot artifact`, the [`Header`] as one line of JSON, the plan and device code in
//! postcard's encoding, and the BLAKE3 hash of all that. Only the two lines are the same in every format.

mod cache;
mod header;
#[cfg(test)]
mod tests;

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ingot_ir::Plan;
use ingot_ir::launch::DeviceCode;

pub use cache::{Cache, Entry, Miss, cache_dir};
pub use header::{Header, Inputs, ModelName, Settings, digest};

/// The layout that this release reads and writes.
pub const FORMAT: u32 = 2;

pub const EXTENSION: &str = "ingot";

/// Starts the name of a file that is still being written.
const UNFINISHED_PREFIX: &str = ".tmp";

const MAGIC: &[u8] = b"ingot artifact\n";

#[derive(Clone, Debug, PartialEq)]
pub struct Artifact {
    pub header: Header,
    pub plan: Plan,
    /// A plan for the CPU has none.
    pub code: Option<DeviceCode>,
}

impl Artifact {
    /// Reads an artifact that the compiler `build` wrote. Another's kernels may expect other arguments.
    pub fn read(path: &Path, build: &str) -> Result<Self> {
        let name = path.display();
        let header = Header::read(path)?;
        let bytes = fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let remedy = format!("rebuild it with `ingot compile {name} -o NEW.ingot`");
        ensure!(header.format == FORMAT, "{name} has format {}, not {FORMAT}; {remedy}", header.format);
        let (content, _) = (bytes.split_last_chunk())
            .filter(|(content, checksum)| blake3::hash(content) == **checksum)
            .with_context(|| format!("{name} is truncated or damaged (its checksum is wrong); {remedy}"))?;
        ensure!(
            header.build == build,
            "{name} is from Ingot {}, and this is {build}; {remedy}",
            header.build
        );
        let body = content.splitn(3, |&byte| byte == b'\n').last().unwrap_or_default();
        let (plan, code) =
            postcard::from_bytes(body).with_context(|| format!("{name} is damaged; {remedy}"))?;
        Ok(Self { header, plan, code })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        write_whole(path, &self.to_bytes()?)
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        let lines = [MAGIC, &serde_json::to_vec(&self.header)?, b"\n"].concat();
        let mut bytes = postcard::to_extend(&(&self.plan, &self.code), lines)?;
        bytes.extend(blake3::hash(&bytes).as_bytes());
        Ok(bytes)
    }
}

impl Header {
    /// Reads the header of an artifact of any format, however damaged the rest is.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let cannot_read = || format!("cannot read {name}");
        let mut file = BufReader::new(File::open(path).with_context(cannot_read)?);
        let (mut magic, mut line) = (Vec::new(), Vec::new());
        file.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic).with_context(cannot_read)?;
        ensure!(magic == MAGIC, "{name} is not an Ingot artifact");
        file.read_until(b'\n', &mut line).with_context(cannot_read)?;
        serde_json::from_slice(&line).with_context(|| format!("the header of {name} is truncated or damaged"))
    }
}

/// Replaces `path` in one step, so that no reader ever sees part of a file.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let publish = || {
        ensure!(path.is_file() || !path.exists(), "it is not a regular file");
        let mut file = tempfile::Builder::new()
            .prefix(UNFINISHED_PREFIX)
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().context("it names no file")?)?;
        file.write_all(bytes)?;
        file.persist(path)?;
        Ok(())
    };
    publish().with_context(|| format!("cannot write {}", path.display()))
}
