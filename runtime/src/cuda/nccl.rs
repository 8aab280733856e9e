//! NVIDIA's collectives. The library is opened only for a sharded plan.
//!
//! cudarc declares its types, but never looks for it under the name that NVIDIA's packages install.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaStream;
use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t};
use ingot_ir::DType;
use ingot_ir::parallel::Collective;
use libloading::Library;

use super::Gpu;
use super::link::Transfer;

const LIBRARY: &str = "libnccl.so.2";

/// An `ncclResult_t`, to which later releases may add values. Zero is success.
type Status = c_int;

#[derive(Clone, Copy)]
pub struct Nccl {
    init_all: unsafe extern "C" fn(*mut ncclComm_t, c_int, *const c_int) -> Status,
    destroy: unsafe extern "C" fn(ncclComm_t) -> Status,
    all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        ncclDataType_t,
        ncclRedOp_t,
        ncclComm_t,
        cudaStream_t,
    ) -> Status,
    all_gather: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        ncclDataType_t,
        ncclComm_t,
        cudaStream_t,
    ) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Nccl {
    pub fn open() -> Result<Self> {
        // SAFETY: NCCL's initialisers have no preconditions, the types are those of nccl.h, and the library is
        // never unloaded.
        let open = || unsafe {
            let library = &*Box::leak(Box::new(Library::new(LIBRARY)?));
            anyhow::Ok(Self {
                init_all: *library.get(b"ncclCommInitAll")?,
                destroy: *library.get(b"ncclCommDestroy")?,
                all_reduce: *library.get(b"ncclAllReduce")?,
                all_gather: *library.get(b"ncclAllGather")?,
                error_string: *library.get(b"ncclGetErrorString")?,
            })
        };
        open().with_context(|| {
            format!("several GPUs need NCCL: put the folder of {LIBRARY} on LD_LIBRARY_PATH")
        })
    }

    /// A communicator for each of these GPUs, which must all differ.
    pub fn connect(self, gpus: &[Gpu]) -> Result<Vec<Communicator>> {
        let ordinals = Vec::from_iter(gpus.iter().map(|gpu| gpu.context.ordinal() as c_int));
        let mut raw = vec![ptr::null_mut(); gpus.len()];
        // SAFETY: both arrays have an element for each GPU.
        let status = unsafe { (self.init_all)(raw.as_mut_ptr(), gpus.len() as c_int, ordinals.as_ptr()) };
        self.check(status).context("cannot connect the GPUs")?;
        let group = Arc::new(Group { nccl: self, raw, _gpus: gpus.to_vec() });
        Ok((0..gpus.len()).map(|rank| Communicator { group: group.clone(), rank }).collect())
    }

    fn check(self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL has a static string for any status.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) };
        bail!("NCCL reports: {}", text.to_string_lossy())
    }
}

/// Destroying a communicator can wait for the other ranks, so all go together once no rank has a use for them.
struct Group {
    nccl: Nccl,
    raw: Vec<ncclComm_t>,
    /// Keeps their contexts alive.
    _gpus: Vec<Gpu>,
}

// SAFETY: any thread may use a communicator, and each has only one `Communicator`, which needs `&mut` to do so.
unsafe impl Send for Group {}
// SAFETY: as above.
unsafe impl Sync for Group {}

impl Drop for Group {
    fn drop(&mut self) {
        for &communicator in &self.raw {
            // SAFETY: it is live, and nothing refers to it any more.
            unsafe { (self.nccl.destroy)(communicator) };
        }
    }
}

/// Drop the graphs that captured its collectives first, since NCCL waits for that.
pub struct Communicator {
    group: Arc<Group>,
    rank: usize,
}

impl Communicator {
    /// Puts the collective on the stream, or in the graph that the stream is capturing.
    ///
    /// # Safety
    /// The stream and both addresses must be of this rank's GPU, and the memory must hold the transfer whenever it runs.
    pub(super) unsafe fn enqueue(
        &mut self,
        transfer: &Transfer,
        from: u64,
        to: u64,
        stream: &CudaStream,
    ) -> Result<()> {
        let (nccl, communicator, stream) =
            (self.group.nccl, self.group.raw[self.rank], stream.cu_stream().cast());
        let (from, to, &Transfer { collective, dtype, bytes, .. }) =
            (from as *const c_void, to as *mut c_void, transfer);
        let status = match collective {
            Collective::AllReduce => {
                let (count, dtype) = (bytes / dtype.bytes(), float_type(dtype)?);
                // SAFETY: the caller's promise.
                unsafe {
                    (nccl.all_reduce)(from, to, count, dtype, ncclRedOp_t::ncclSum, communicator, stream)
                }
            }
            // SAFETY: the caller's promise.
            Collective::AllGather => unsafe {
                (nccl.all_gather)(from, to, bytes, ncclDataType_t::ncclUint8, communicator, stream)
            },
        };
        nccl.check(status).with_context(|| format!("cannot launch `{collective}`"))
    }
}

fn float_type(dtype: DType) -> Result<ncclDataType_t> {
    Ok(match dtype {
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::F16 => ncclDataType_t::ncclFloat16,
        _ => bail!("ranks cannot add up {dtype}"),
    })
}
