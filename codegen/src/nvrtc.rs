//! NVIDIA's run-time compiler, which turns CUDA source into cubins with no GPU, driver or toolkit.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, ptr};

use anyhow::{Context, Result, bail, ensure};
use cudarc::nvrtc::result::NvrtcError;
use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use libloading::Library;

/// The version of NVIDIA's `nvidia-cuda-nvrtc` wheel that Ingot installs, and where it keeps the library.
const WHEEL_VERSION: &str = "13.0.88";
const WHEEL_LIBRARIES: &str = "nvidia/cu13/lib";

const LIBRARY_NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

/// Proof that NVRTC is loaded.
#[derive(Debug)]
pub struct Nvrtc {
    version: String,
    has_cache: bool,
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and whatever the options asked for.
    pub log: String,
}

impl Nvrtc {
    /// The NVRTC on the loader path or under `CUDA_HOME`, if there is one.
    pub fn installed() -> Option<Self> {
        Self::on_loader_path()
            .or_else(|| Self::in_folder(&Path::new(&env::var_os("CUDA_HOME")?).join("lib64")))
    }

    /// [`Self::installed`], or else NVIDIA's wheel, which pip puts in `install_dir` on first use.
    pub fn find(install_dir: &Path) -> Result<Self> {
        if let Some(installed) = Self::installed() {
            return Ok(installed);
        }
        let libraries = wheel(install_dir).context(
            "compiling for a GPU needs NVRTC, which is neither on the loader path nor under CUDA_HOME",
        )?;
        Self::in_folder(&libraries).with_context(|| format!("cannot load NVRTC from {}", libraries.display()))
    }

    /// Such as `13.0`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Whether it takes `--no-cache`. Without that, where NVIDIA's driver is present, a repeated compile has no log.
    pub fn has_cache(&self) -> bool {
        self.has_cache
    }

    /// Compiles `source`, which may include `headers` (name, text), for the architecture in `options`.
    pub fn compile(&self, source: &str, headers: &[(&str, &str)], options: &[String]) -> Result<Compiled> {
        let program = Program::new(source, headers)?;
        let outcome = program.compile(options);
        let log = program.output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
        let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy().into_owned();
        if let Err(error) = outcome {
            bail!("NVRTC {} failed with {error}:\n{log}", self.version);
        }
        let cubin = program.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?;
        ensure!(!cubin.is_empty(), "NVRTC made no cubin; the options must name an `sm_` architecture");
        Ok(Compiled { cubin, log })
    }

    fn on_loader_path() -> Option<Self> {
        let (mut major, mut minor) = (0, 0);
        // Asking by name also finds a library that `in_folder` has loaded, and so will cudarc.
        LIBRARY_NAMES.iter().find_map(|name| keep_loaded(Path::new(name)))?;
        // SAFETY: the library is loaded, and both pointers are to live integers.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().ok()?;
        Some(Self { version: format!("{major}.{minor}"), has_cache: (major, minor) >= (12, 9) })
    }

    fn in_folder(folder: &Path) -> Option<Self> {
        LIBRARY_NAMES.iter().find_map(|name| keep_loaded(&folder.join(name)))?;
        let nvrtc = Self::on_loader_path()?;
        // NVRTC opens this by name alone, which would not search the folder.
        keep_loaded(&folder.join(format!("libnvrtc-builtins.so.{}", nvrtc.version)))?;
        Some(nvrtc)
    }
}

fn keep_loaded(library: &Path) -> Option<()> {
    // SAFETY: NVRTC's initialisers have no preconditions, and it is never unloaded.
    unsafe { Library::new(library.as_os_str()) }.ok().map(std::mem::forget)
}

/// The folder of the wheel's libraries, which this installs if they are absent.
fn wheel(install_dir: &Path) -> Result<PathBuf> {
    let home = install_dir.join(format!("nvrtc-{WHEEL_VERSION}"));
    let libraries = home.join(WHEEL_LIBRARIES);
    if home.exists() {
        return Ok(libraries);
    }
    let requirement = format!("nvidia-cuda-nvrtc=={WHEEL_VERSION}");
    ensure!(!is_offline(), "HF_HUB_OFFLINE forbids installing {requirement}");
    let cannot_write = || format!("cannot write to {}", install_dir.display());
    fs::create_dir_all(install_dir).with_context(cannot_write)?;
    let lock = fs::File::create(install_dir.join("nvrtc.lock")).with_context(cannot_write)?;
    lock.lock()?;
    if !home.exists() {
        tracing::info!("NVRTC is absent; installing NVIDIA's {requirement} (90 MB) into {}", home.display());
        // The rename keeps an interrupted install from passing for a whole one.
        pip_install(&requirement, install_dir, "nvrtc.partial")?;
        fs::rename(install_dir.join("nvrtc.partial"), &home).with_context(cannot_write)?;
    }
    Ok(libraries)
}

/// Runs in `parent`, since `python3 -m` would import from the user's working directory.
fn pip_install(requirement: &str, parent: &Path, folder: &str) -> Result<()> {
    let output = Command::new("python3")
        .args(["-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", "--only-binary=:all:"])
        .args(["--target", folder, requirement])
        .current_dir(parent)
        .output()
        .with_context(|| format!("cannot run python3 to install {requirement}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "pip could not install {requirement}: {}", complaint.trim());
    Ok(())
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// A live program, used by one thread.
struct Program(nvrtcProgram);

impl Program {
    fn new(source: &str, headers: &[(&str, &str)]) -> Result<Self> {
        let source = CString::new(source)?;
        let names = CStrings::new(headers.iter().map(|header| header.0))?;
        let texts = CStrings::new(headers.iter().map(|header| header.1))?;
        let (mut program, name) = (ptr::null_mut(), c"kernel.cu");
        // SAFETY: every pointer is to a live C string, and NVRTC copies them.
        let status = unsafe {
            sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                names.count(),
                texts.as_ptr(),
                names.as_ptr(),
            )
        };
        status.result()?;
        Ok(Self(program))
    }

    fn compile(&self, options: &[String]) -> Result<()> {
        let options = CStrings::new(options.iter().map(String::as_str))?;
        // SAFETY: the program is live, and so are the options.
        Ok(unsafe { sys::nvrtcCompileProgram(self.0, options.count(), options.as_ptr()) }.result()?)
    }

    fn output(
        &self,
        get_size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>, NvrtcError> {
        let mut size = 0;
        // SAFETY: the program is live.
        unsafe { get_size(self.0, &mut size) }.result()?;
        let mut bytes = vec![0u8; size];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { get(self.0, bytes.as_mut_ptr().cast()) }.result()?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// A C array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(strings: impl Iterator<Item = &'a str>) -> Result<Self> {
        let owners = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: owners.iter().map(|string| string.as_ptr()).collect(), _owners: owners })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn as_ptr(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}
