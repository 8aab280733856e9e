//! The driver calls that Ingot makes. Work runs before its call returns, so streams and events order nothing.
//!
//! Each function's safety conditions are those of the driver's own.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::slice::from_raw_parts;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::card::card;
use crate::global::{self, Global, Side};
use crate::kernel::Kernel;
use crate::launch::Launch;
use crate::tensor_map::TensorMap;

type Status = c_int;
const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const INVALID_PTX: Status = 218;
const LAUNCH_FAILED: Status = 719;

type Out<'a, T> = &'a mut MaybeUninit<T>;
type Handle = usize;
type Module = Vec<Arc<Kernel>>;
type Graph = Vec<Launch>;

/// Every context, stream and event.
const ONLY_HANDLE: Handle = 0x100;

thread_local!(static CAPTURE: RefCell<Option<Graph>> = const { RefCell::new(None) });

fn give<T>(out: Out<T>, value: T) -> Status {
    out.write(value);
    SUCCESS
}

/// A status cannot say what went wrong, so that goes to stderr.
fn attempt(failure: Status, work: impl FnOnce() -> Result<()>) -> Status {
    work().inspect_err(|error| eprintln!("simulator: {error:#}")).map_or(failure, |()| SUCCESS)
}

fn answer<T>(out: Out<T>, failure: Status, work: impl FnOnce() -> Result<T>) -> Status {
    attempt(failure, || work().map(|value| _ = out.write(value)))
}

/// Exports functions that need no unsafe code, or just succeed if they have no body.
macro_rules! export {
    ($(fn $name:ident($($parameter:tt: $ty:ty),*) $(=> $body:expr)?;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $ty),*) -> Status {
            SUCCESS $(| $body)?
        }
    )*};
}

export! {
    fn cuInit(_: u32) => attempt(INVALID_VALUE, || card().map(drop));
    fn cuDriverGetVersion(out: Out<c_int>) => give(out, 13_000);
    fn cuDeviceGetCount(out: Out<c_int>) => give(out, 1);
    fn cuDeviceGet(out: Out<c_int>, _: c_int) => give(out, 0);
    fn cuDeviceGetAttribute(out: Out<c_int>, id: u32, _: c_int) => answer(out, INVALID_VALUE, || attribute(id));
    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, _: c_int) => give(out, ONLY_HANDLE);
    fn cuDevicePrimaryCtxRelease_v2(_: c_int);
    fn cuCtxGetCurrent(out: Out<Handle>) => give(out, ONLY_HANDLE);
    fn cuCtxSetCurrent(_: Handle);
    fn cuCtxSynchronize();
    fn cuGetErrorName(status: Status, out: Out<*const c_char>) => give(out, describe(status));
    fn cuGetErrorString(status: Status, out: Out<*const c_char>) => give(out, describe(status));

    fn cuStreamCreate(out: Out<Handle>, _: u32) => give(out, ONLY_HANDLE);
    fn cuStreamDestroy_v2(_: Handle);
    fn cuStreamSynchronize(_: Handle);
    fn cuStreamWaitEvent(_: Handle, _: Handle, _: u32);
    fn cuEventCreate(out: Out<Handle>, _: u32) => give(out, ONLY_HANDLE);
    fn cuEventDestroy_v2(_: Handle);
    fn cuEventRecord(_: Handle, _: Handle);
    fn cuEventSynchronize(_: Handle);

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) =>
        give(free, free_bytes()) | answer(total, INVALID_VALUE, || Ok(card()?.memory_bytes));
    fn cuMemAlloc_v2(out: Out<u64>, bytes: usize) => allocate(out, bytes, Side::Device);
    fn cuMemHostAlloc(out: Out<u64>, bytes: usize, _: u32) => allocate(out, bytes, Side::Host);
    fn cuMemFree_v2(address: u64) => attempt(INVALID_VALUE, || global::free(address));
    fn cuMemFreeHost(address: u64) => attempt(INVALID_VALUE, || global::free(address));
    fn cuMemsetD8Async(to: u64, byte: u8, count: usize, _: Handle) =>
        with_memory(to, count, |memory| memory.fill(byte));

    fn cuModuleUnload(_: Box<Module>);
    fn cuFuncSetAttribute(kernel: &Arc<Kernel>, id: u32, value: u32) =>
        attempt(INVALID_VALUE, || set_attribute(kernel, id, value as usize));

    fn cuStreamBeginCapture_v2(_: Handle, _: u32) =>
        CAPTURE.replace(Some(Graph::new())).map_or(SUCCESS, |_| INVALID_VALUE);
    fn cuStreamEndCapture(_: Handle, out: Out<Box<Graph>>) =>
        CAPTURE.take().map_or(INVALID_VALUE, |graph| give(out, Box::new(graph)));
    fn cuGraphInstantiateWithFlags(out: Out<Box<Graph>>, graph: &Graph, _: u64) =>
        give(out, Box::new(graph.clone()));
    fn cuGraphLaunch(graph: &Graph, _: Handle) =>
        attempt(LAUNCH_FAILED, || graph.iter().try_for_each(Launch::run));
    fn cuGraphDestroy(_: Box<Graph>);
    fn cuGraphExecDestroy(_: Box<Graph>);
}

fn describe(status: Status) -> *const c_char {
    if status == OUT_OF_MEMORY { c"out of memory" } else { c"the simulator has printed why" }.as_ptr()
}

fn attribute(id: u32) -> Result<c_int> {
    const MULTIPROCESSORS: u32 = 16;
    const MAJOR: u32 = 75;
    const MINOR: u32 = 76;
    const MEMORY_POOLS: u32 = 115;
    Ok(match id {
        MULTIPROCESSORS => card()?.cores as c_int,
        MAJOR => card()?.sm / 10,
        MINOR => card()?.sm % 10,
        MEMORY_POOLS => 0,
        _ => bail!("device attribute {id} is not simulated"),
    })
}

fn set_attribute(kernel: &Kernel, id: u32, value: usize) -> Result<()> {
    const MOST_DYNAMIC_SHARED_BYTES: u32 = 8;
    ensure!(id == MOST_DYNAMIC_SHARED_BYTES, "function attribute {id} is not simulated");
    let (wanted, most) = (kernel.static_shared_bytes + value, card()?.shared_bytes);
    ensure!(wanted <= most, "{} wants {wanted} bytes of shared memory, and the card has {most}", kernel.name);
    kernel.most_dynamic_shared_bytes.store(value, Ordering::Relaxed);
    Ok(())
}

fn free_bytes() -> usize {
    card().map_or(0, |card| card.memory_bytes.saturating_sub(global::device_bytes()))
}

fn allocate(out: Out<u64>, bytes: usize, side: Side) -> Status {
    if side == Side::Device && bytes > free_bytes() {
        return OUT_OF_MEMORY;
    }
    global::allocate(bytes, side).map_or(OUT_OF_MEMORY, |address| give(out, address))
}

fn with_memory(address: u64, count: usize, work: impl FnOnce(&mut [u8])) -> Status {
    attempt(INVALID_VALUE, || Global::now().bytes(address, count).map(work))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(out: *mut u8, capacity: c_int, _: c_int) -> Status {
    attempt(INVALID_VALUE, || {
        let name = format!("Simulated sm_{}\0", card()?.sm);
        // SAFETY: the caller's buffer has this capacity.
        unsafe { out.copy_from(name.as_ptr(), name.len().min(capacity as usize)) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, count: usize, _: Handle) -> Status {
    // SAFETY: the caller's buffer has this many bytes.
    with_memory(to, count, |memory| unsafe { memory.as_mut_ptr().copy_from(from, count) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, count: usize) -> Status {
    // SAFETY: the caller's buffer has this many bytes.
    with_memory(from, count, |memory| unsafe { to.copy_from(memory.as_ptr(), count) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(out: Out<Box<Module>>, image: *const c_char) -> Status {
    // SAFETY: PTX is a C string, and a cubin has a zero in its header.
    let image = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    answer(out, INVALID_PTX, || {
        ensure!(!image.starts_with("\x7fELF"), "this is machine code; compile under the simulator too");
        Ok(Box::new(Kernel::load(&image)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction<'a>(
    out: Out<&'a Arc<Kernel>>,
    module: &'a Module,
    name: *const c_char,
) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    answer(out, INVALID_VALUE, || {
        module.iter().find(|kernel| kernel.name == name).with_context(|| format!("there is no kernel {name}"))
    })
}

#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: &LaunchConfig,
    kernel: &Arc<Kernel>,
    arguments: *const *const u8,
    _: Handle,
) -> Status {
    const CLUSTER_SHAPE: u32 = 4;
    const DEPENDENT_LAUNCH: u32 = 6;
    attempt(LAUNCH_FAILED, || {
        let mut parameters = Vec::new();
        for (index, place) in kernel.parameters.iter().enumerate() {
            parameters.resize(place.start, 0);
            // SAFETY: the caller passes a value of the right size for each parameter.
            parameters.extend(unsafe { from_raw_parts(*arguments.add(index), place.len()) });
        }
        let mut cluster = 1;
        for index in 0..config.attribute_count as usize {
            // SAFETY: the caller passes this many attributes.
            match unsafe { &*config.attributes.add(index) } {
                LaunchAttribute { id: CLUSTER_SHAPE, value: [width, 1, 1, ..], .. } => cluster = *width,
                LaunchAttribute { id: DEPENDENT_LAUNCH, .. } => {}
                LaunchAttribute { id, .. } => bail!("launch attribute {id} is not simulated in this form"),
            }
        }
        let LaunchConfig { grid, block, shared_bytes, .. } = *config;
        let launch = Launch { kernel: kernel.clone(), grid, block, cluster, shared_bytes, parameters };
        launch.check(card()?).with_context(|| format!("cannot launch {}", kernel.name))?;
        CAPTURE.with_borrow_mut(|capture| match capture {
            Some(graph) => {
                graph.push(launch);
                Ok(())
            }
            None => launch.run(),
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    out: Out<[u64; 16]>,
    data_type: u32,
    rank: u32,
    address: u64,
    extents: *const u64,
    strides: *const u64,
    box_extents: *const u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fill: u32,
) -> Status {
    answer(out, INVALID_VALUE, || {
        ensure!(rank == 2, "only tensor maps of rank 2 are simulated");
        // SAFETY: the arrays have the lengths that this rank needs.
        let ([cols, rows], row_bytes, box_extents, steps) = unsafe {
            (*extents.cast(), *strides, *box_extents.cast::<[u32; 2]>(), *steps.cast::<[u32; 2]>())
        };
        ensure!(steps == [1, 1] && interleave == 0 && fill == 0, "only plain tensor maps are simulated");
        let lookup = |table: &[u64], what, index: u32| {
            table.get(index as usize).copied().ok_or_else(|| anyhow!("{what} {index} is not simulated"))
        };
        let element_bytes = lookup(&[1, 2, 4, 4, 8, 8, 2, 4, 8, 2], "data type", data_type)?;
        let swizzle_bytes = lookup(&[16, 32, 64, 128], "swizzle", swizzle)?;
        let [box_cols, box_rows] = box_extents.map(u64::from);
        TensorMap { address, element_bytes, cols, rows, row_bytes, box_cols, box_rows, swizzle_bytes }
            .encode()
    })
}
