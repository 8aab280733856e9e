//! Hashes the compiler's source, so that a changed compiler never reuses what an older one built.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

const COMPILER: [&str; 5] = ["ir/src", "passes/src", "codegen/src", "kernels", "Cargo.lock"];

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    // A packaged crate has only the lock file. Its compiler is a release, which the version identifies.
    for path in COMPILER.into_iter().filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={path}");
        hash_tree(Path::new(path), &mut hasher)?;
    }
    println!("cargo::rustc-env=INGOT_SOURCE_HASH={:016x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        (path, fs::read(path)?).hash(hasher);
        return Ok(());
    }
    let mut children = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    children.sort();
    children.iter().try_for_each(|child| hash_tree(child, hasher))
}
