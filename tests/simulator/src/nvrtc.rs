//! Stands in for NVRTC, to hand out PTX where a cubin is asked for.
//!
//! Ingot loads the real library by its versioned name, but cudarc then calls whichever is `libnvrtc.so`.
//! Each function's safety conditions are those of NVRTC's own.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, process, ptr};

use libloading::Library;

type Status = c_int;
type Strings = *const *const c_char;

static REAL: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: NVRTC's initialisers have no preconditions.
    let open = |name| unsafe { Library::new(name) }.ok();
    ["libnvrtc.so.13", "libnvrtc.so.12"].into_iter().find_map(open).expect("the real NVRTC is not loaded")
});

macro_rules! real {
    ($name:ident($($argument:expr => $ty:ty),*)) => {
        REAL.get::<unsafe extern "C" fn($($ty),*) -> Status>(stringify!($name)).unwrap()($($argument),*)
    };
}

struct Program {
    real: *mut c_void,
    /// Of everything that the PTX depends on.
    hasher: DefaultHasher,
    ptx: Vec<u8>,
}

unsafe fn strings<'a>(array: Strings, count: c_int) -> impl Iterator<Item = &'a CStr> {
    // SAFETY: the caller passes an array of this many C strings.
    (0..count as usize).map(move |index| unsafe { CStr::from_ptr(*array.add(index)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> Status {
    // SAFETY: forwarded unchanged.
    unsafe { real!(nvrtcVersion(major => *mut c_int, minor => *mut c_int)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(
    out: &mut *mut Program,
    source: *const c_char,
    name: *const c_char,
    count: c_int,
    headers: Strings,
    names: Strings,
) -> Status {
    let (mut real, mut hasher, mut version) = (ptr::null_mut(), DefaultHasher::new(), (0, 0));
    // SAFETY: the arguments are read as NVRTC reads them, and forwarded unchanged.
    let status = unsafe {
        nvrtcVersion(&mut version.0, &mut version.1);
        (version, CStr::from_ptr(source), Vec::from_iter(strings(headers, count))).hash(&mut hasher);
        real!(nvrtcCreateProgram(
            &mut real => *mut *mut c_void, source => *const c_char, name => *const c_char,
            count => c_int, headers => Strings, names => Strings
        ))
    };
    *out = Box::into_raw(Box::new(Program { real, hasher, ptx: Vec::new() }));
    status
}

/// Compiling takes longer than simulating a small model, so each PTX is kept in a file.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCompileProgram(program: &mut Program, count: c_int, options: Strings) -> Status {
    // SAFETY: the caller passes this many options.
    let options = unsafe { strings(options, count) }.map(|option| option.to_string_lossy());
    let options = options.map(|option| option.replace("=sm_", "=compute_"));
    let options = Vec::from_iter(options.chain(["--generate-line-info".into()]).flat_map(CString::new));
    options.hash(&mut program.hasher);
    let folder = env::var_os("INGOT_CACHE_DIR").map_or_else(env::temp_dir, PathBuf::from).join("ptx");
    let file = folder.join(format!("{:016x}.ptx", program.hasher.finish()));

    if let Ok(kept) = fs::read(&file) {
        program.ptx = kept;
    } else {
        match compile(program, &options) {
            Ok(ptx) => program.ptx = [format!("// {}\n", file.display()).into_bytes(), ptx].concat(),
            Err(status) => return status,
        }
        // A file that cannot be kept is compiled again next time.
        let partial = file.with_extension(format!("{}-{:p}", process::id(), program.real));
        _ = fs::create_dir_all(folder)
            .and_then(|()| fs::write(&partial, &program.ptx))
            .and_then(|()| fs::rename(&partial, file));
    }
    program.ptx.push(0);
    0
}

fn compile(program: &Program, options: &[CString]) -> Result<Vec<u8>, Status> {
    let check = |status| if status == 0 { Ok(()) } else { Err(status) };
    let (options, mut size) = (Vec::from_iter(options.iter().map(|option| option.as_ptr())), 0);
    // SAFETY: the program and the options are live, and the buffer has the size that NVRTC asks for.
    unsafe {
        check(real!(nvrtcCompileProgram(
            program.real => *mut c_void, options.len() as c_int => c_int, options.as_ptr() => Strings
        )))?;
        check(real!(nvrtcGetPTXSize(program.real => *mut c_void, &mut size => *mut usize)))?;
        let mut ptx = vec![0; size];
        check(real!(nvrtcGetPTX(program.real => *mut c_void, ptx.as_mut_ptr() => *mut u8)))?;
        ptx.pop();
        Ok(ptx)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetProgramLogSize(program: &Program, size: *mut usize) -> Status {
    // SAFETY: forwarded unchanged.
    unsafe { real!(nvrtcGetProgramLogSize(program.real => *mut c_void, size => *mut usize)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetProgramLog(program: &Program, log: *mut c_char) -> Status {
    // SAFETY: forwarded unchanged.
    unsafe { real!(nvrtcGetProgramLog(program.real => *mut c_void, log => *mut c_char)) }
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetCUBINSize(program: &Program, size: &mut usize) -> Status {
    *size = program.ptx.len();
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetCUBIN(program: &Program, cubin: *mut u8) -> Status {
    // SAFETY: the caller's buffer has the size that it was told.
    unsafe { cubin.copy_from(program.ptx.as_ptr(), program.ptx.len()) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcDestroyProgram(program: &mut *mut Program) -> Status {
    // SAFETY: `nvrtcCreateProgram` boxed it, and it is not used again.
    unsafe { real!(nvrtcDestroyProgram(&mut Box::from_raw(*program).real => *mut *mut c_void)) }
}
