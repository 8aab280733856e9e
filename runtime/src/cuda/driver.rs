//! Owners of driver objects. cudarc's own safe types track every buffer with events, which graph capture
//! cannot allow, and they lack dependent launches, clusters and tensor maps.

use std::ffi::{CString, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::{self, CUlaunchAttributeID, CUresult};
use cudarc::driver::{CudaContext, CudaStream};
use ingot_ir::launch::{Launch, TensorMap};

/// Runs a driver call that fills in its first argument.
///
/// # Safety
/// `create` must initialise the value whenever it succeeds.
unsafe fn created<T>(create: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    create(value.as_mut_ptr()).result()?;
    // SAFETY: the call succeeded.
    Ok(unsafe { value.assume_init() })
}

/// A driver handle that is released when it is dropped, and keeps its context alive until then.
struct Owned<T: Copy> {
    raw: T,
    release: unsafe fn(T) -> CUresult,
    context: Arc<CudaContext>,
}

impl<T: Copy> Owned<T> {
    /// # Safety
    /// As for [`created`], and `release` must be how that value is freed.
    unsafe fn new(
        context: &Arc<CudaContext>,
        create: impl FnOnce(*mut T) -> CUresult,
        release: unsafe fn(T) -> CUresult,
    ) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the caller's promise.
        Ok(Self { raw: unsafe { created(create)? }, release, context: context.clone() })
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // After a device fault these calls fail too, and there is nothing left to free.
        _ = self.context.bind_to_thread();
        // SAFETY: the handle is live, and this is its only owner.
        unsafe { (self.release)(self.raw) };
    }
}

// SAFETY: driver handles may be used from any thread that has bound their context.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: the driver serialises its own use of a handle.
unsafe impl<T: Copy> Sync for Owned<T> {}

pub struct DeviceMemory {
    address: Owned<u64>,
    bytes: usize,
}

impl DeviceMemory {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        // SAFETY: a matching allocator and deallocator.
        let address =
            unsafe { Owned::new(context, |out| sys::cuMemAlloc_v2(out, bytes.max(1)), sys::cuMemFree_v2)? };
        Ok(Self { address, bytes })
    }

    pub fn address(&self) -> u64 {
        self.address.raw
    }

    pub fn fill(&self, byte: u8, stream: &CudaStream) -> Result<()> {
        // SAFETY: the range is this allocation.
        Ok(unsafe { sys::cuMemsetD8Async(self.address(), byte, self.bytes, stream.cu_stream()) }.result()?)
    }

    /// Starts copying the first `bytes` of `from`, which should not change until the stream has done so.
    pub fn upload(
        &self,
        offset: usize,
        from: &PinnedMemory,
        bytes: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        assert!(offset + bytes <= self.bytes && bytes <= from.bytes);
        let to = self.address() + offset as u64;
        // SAFETY: both ranges were just checked, and freeing either waits for the copy.
        Ok(unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.pointer.raw, bytes, stream.cu_stream()) }.result()?)
    }

    pub fn download(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        assert!(offset + into.len() <= self.bytes);
        let from = self.address() + offset as u64;
        // SAFETY: the range was just checked, and the copy is synchronous.
        Ok(unsafe { sys::cuMemcpyDtoH_v2(into.as_mut_ptr().cast(), from, into.len()) }.result()?)
    }
}

/// Host memory that the device can read and write at the same address.
pub struct PinnedMemory {
    pointer: Owned<*mut c_void>,
    bytes: usize,
}

impl PinnedMemory {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        let allocate = |out| {
            // SAFETY: `out` is valid for a write.
            unsafe { sys::cuMemHostAlloc(out, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP) }
        };
        // SAFETY: a matching allocator and deallocator.
        Ok(Self { pointer: unsafe { Owned::new(context, allocate, sys::cuMemFreeHost)? }, bytes })
    }

    pub fn address(&self) -> u64 {
        self.pointer.raw as u64
    }

    /// The owner must first have waited for the device to finish writing this memory.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the allocation has this length, and the driver maps it in as initialised pages.
        unsafe { std::slice::from_raw_parts(self.pointer.raw.cast(), self.bytes) }
    }

    /// The owner must first have waited for the device to finish with this memory.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the allocation has this length, and the driver maps it in as initialised pages.
        unsafe { std::slice::from_raw_parts_mut(self.pointer.raw.cast(), self.bytes) }
    }
}

pub struct Module(Owned<sys::CUmodule>);

impl Module {
    pub fn load(context: &Arc<CudaContext>, cubin: &[u8]) -> Result<Self> {
        // SAFETY: the cubin is whole, as NVRTC wrote it or as the artifact's checksum attests.
        let module = unsafe {
            Owned::new(context, |out| sys::cuModuleLoadData(out, cubin.as_ptr().cast()), sys::cuModuleUnload)
        };
        module.map(Self)
    }

    /// With `overlap`, the kernel may start before the one before it has ended.
    ///
    /// # Safety
    /// `parameters` must be the kernel's, and whatever they point at must outlive each run of it.
    pub unsafe fn launch(
        &self,
        launch: &Launch,
        parameters: &[&[u8]],
        overlap: bool,
        stream: &CudaStream,
    ) -> Result<()> {
        let entry = CString::new(launch.entry.as_str())?;
        let attribute = |id, words: [usize; 3]| {
            // SAFETY: an attribute is plain data, and both of those used here are a few leading integers.
            unsafe {
                let mut attribute = sys::CUlaunchAttribute { id, ..std::mem::zeroed() };
                (&raw mut attribute.value).cast::<[u32; 3]>().write(words.map(|word| word as u32));
                attribute
            }
        };
        let overlapped =
            attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0]);
        let clustered =
            attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [launch.cluster, 1, 1]);
        let mut attributes = Vec::from_iter(
            overlap.then_some(overlapped).into_iter().chain((launch.cluster > 1).then_some(clustered)),
        );
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0].try_into()?,
            gridDimY: launch.grid[1].try_into()?,
            gridDimZ: 1,
            blockDimX: launch.threads.try_into()?,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes.try_into()?,
            hStream: stream.cu_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut pointers: Vec<*mut c_void> =
            parameters.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        // SAFETY: the driver copies the name, the attributes and the parameters before it returns.
        unsafe {
            let function = created(|out| sys::cuModuleGetFunction(out, self.0.raw, entry.as_ptr()))?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            sys::cuFuncSetAttribute(function, limit, launch.shared_bytes.try_into()?).result()?;
            Ok(sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), std::ptr::null_mut())
                .result()?)
        }
    }
}

pub struct Graph(Owned<sys::CUgraphExec>);

impl Graph {
    /// Records what `enqueue` puts on the stream, instead of running it.
    pub fn capture(stream: &CudaStream, enqueue: impl FnOnce() -> Result<()>) -> Result<Self> {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = enqueue();
        let context = stream.context();
        // SAFETY: matching constructors and destructors.
        unsafe {
            let graph = Owned::new(
                context,
                |out| sys::cuStreamEndCapture(stream.cu_stream(), out),
                sys::cuGraphDestroy,
            );
            let graph = enqueued.and(graph)?;
            Owned::new(
                context,
                |out| sys::cuGraphInstantiateWithFlags(out, graph.raw, 0),
                sys::cuGraphExecDestroy,
            )
            .map(Self)
        }
    }

    /// # Safety
    /// All that the captured kernels use must still be alive.
    pub unsafe fn launch(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { sys::cuGraphLaunch(self.0.raw, stream.cu_stream()) }.result()?)
    }
}

/// Encodes a tensor map, for a matrix of `rows` at this address.
pub fn tensor_map(address: u64, rows: usize, map: &TensorMap) -> Result<[u64; 16]> {
    let TensorMap { cols, box_rows, box_cols, .. } = *map;
    let swizzle = match box_cols {
        32 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let (extents, row_bytes) = ([cols as u64, rows as u64], [2 * cols as u64]);
    let (box_extents, steps) = ([box_cols as u32, box_rows as u32], [1, 1]);
    // SAFETY: each array has the length that a map of rank 2 needs, and encoding reads no device memory.
    let map = unsafe {
        created(|out| {
            sys::cuTensorMapEncodeTiled(
                out,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                address as *mut c_void,
                extents.as_ptr(),
                row_bytes.as_ptr(),
                box_extents.as_ptr(),
                steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })?
    };
    Ok(map.opaque)
}
