//! One rank: the NCCL program itself.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_faults::now;
use serde_json::{Value, to_value};

use super::library::{Handle, Library, UniqueId};
use super::recorder;
use crate::protocol::{Failure, Order, Training};
use crate::work::{Operation, Share, UNWRITTEN, Work};

const FLOAT: c_int = 7;
const SUM: c_int = 0;
const TO_DEVICE: c_int = 1;
const TO_HOST: c_int = 2;
const NON_BLOCKING: c_int = 1;
const NOT_READY: c_int = 600;
/// Between two looks at a stream. Spinning would take a core from the GPU or the proxy.
const PAUSE: Duration = Duration::from_micros(200);

pub struct Worker {
    cuda: Library,
    nccl: Library,
    stream: Handle,
    communicators: Vec<Communicator>,
    input: Buffer,
    output: Buffer,
    prepared: Option<Share>,
}

struct Communicator {
    handle: Handle,
    rank: usize,
    ranks: usize,
    registrations: Vec<Handle>,
}

/// In device memory.
#[derive(Clone, Copy, Default)]
struct Buffer {
    address: Handle,
    bytes: usize,
}

impl Worker {
    pub fn new(cuda: Library, nccl: &Path) -> Result<Self> {
        let mut stream = 0;
        let path = CString::new(nccl.as_os_str().as_bytes())?;
        // SAFETY: the path names NCCL, which is not yet in use. Only the stand-in has the symbol.
        unsafe {
            if cuda.get::<*const ()>("stand_in_attach").is_ok() {
                cuda.stand_in_attach(path.as_ptr())?;
            }
            cuda.cudaStreamCreateWithFlags(&mut stream, NON_BLOCKING)?;
        }
        Ok(Self {
            cuda,
            nccl: Library::open(nccl)?,
            stream,
            communicators: Vec::new(),
            input: Buffer::default(),
            output: Buffer::default(),
            prepared: None,
        })
    }

    /// NCCL reads its machine's name and its log's once, for its first communicator.
    pub fn learn_machine(&self) -> Result<()> {
        // SAFETY: the output is valid.
        unsafe { self.nccl.ncclCommInitRank(&mut 0, 1, self.new_id()?, 0) }
    }

    pub fn obey(&mut self, order: Order) -> Result<Value> {
        match order {
            Order::NewId => return Ok(to_value(&self.new_id()?.0[..])?),
            Order::Launch { patience } => return Ok(to_value(self.run(patience)?)?),
            Order::TakeCalls => return Ok(to_value(recorder::take())?),
            Order::Init { id, rank, ranks } => {
                let id = UniqueId(id[..].try_into()?);
                // SAFETY: the output is valid.
                self.adopt(|nccl, out| unsafe {
                    nccl.ncclCommInitRank(out, ranks as c_int, id, rank as c_int)
                })
            }
            Order::Split { parts } => {
                let &Communicator { handle, rank, .. } = self.newest()?;
                let (colour, key) = ((rank % parts) as c_int, -(rank as c_int));
                // SAFETY: the communicator is live, and the output valid.
                self.adopt(|nccl, out| unsafe { nccl.ncclCommSplit(handle, colour, key, out, 0) })
            }
            Order::Register { bytes } => self.register(bytes),
            Order::Prepare { work, round } => self.prepare(work, round),
            Order::Train(training) => self.train(training),
            Order::Check => self.check(),
            Order::Destroy => self.close(Library::ncclCommDestroy),
            Order::Abort => self.close(Library::ncclCommAbort),
        }
        .map(|()| Value::Null)
    }

    fn new_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the output is valid.
        unsafe { self.nccl.ncclGetUniqueId(&mut id) }.map(|()| id)
    }

    fn newest(&self) -> Result<&Communicator> {
        self.communicators
            .last()
            .context("there is no communicator")
    }

    fn adopt(&mut self, create: impl FnOnce(Library, &mut Handle) -> Result<()>) -> Result<()> {
        let (mut handle, mut rank, mut ranks) = (0, 0, 0);
        create(self.nccl, &mut handle)?;
        // SAFETY: the communicator is live, and the outputs valid.
        unsafe {
            self.nccl.ncclCommUserRank(handle, &mut rank)?;
            self.nccl.ncclCommCount(handle, &mut ranks)?;
        }
        self.communicators.push(Communicator {
            handle,
            rank: rank as usize,
            ranks: ranks as usize,
            registrations: Vec::new(),
        });
        Ok(())
    }

    fn close(&mut self, close: unsafe fn(Library, Handle) -> Result<()>) -> Result<()> {
        let closed = self.communicators.pop().context("there is none to close")?;
        // SAFETY: the communicator and its registrations are live, and are not used again.
        unsafe {
            for registration in closed.registrations {
                self.nccl.ncclCommDeregister(closed.handle, registration)?;
            }
            close(self.nccl, closed.handle)?;
            self.cuda.cudaStreamSynchronize(self.stream)
        }
    }

    fn reserve(&mut self, input: usize, output: usize) -> Result<()> {
        let is_registered = |other: &Communicator| !other.registrations.is_empty();
        for (buffer, bytes) in [(&mut self.input, input), (&mut self.output, output)] {
            if bytes > buffer.bytes {
                let is_fixed = self.communicators.iter().any(is_registered);
                ensure!(!is_fixed, "a registered buffer cannot grow");
                // SAFETY: no operation is running, so the old buffer is out of use.
                unsafe {
                    self.cuda.cudaFree(std::mem::take(buffer).address)?;
                    self.cuda.cudaMalloc(&mut buffer.address, bytes)?;
                }
                buffer.bytes = bytes;
            }
        }
        Ok(())
    }

    fn register(&mut self, bytes: usize) -> Result<()> {
        self.reserve(bytes, bytes)?;
        let newest = self.communicators.last_mut();
        let newest = newest.context("there is no communicator")?;
        for Buffer { address, bytes } in [self.input, self.output] {
            let mut made = 0;
            // SAFETY: the communicator is live, and the buffer outlives the registration.
            unsafe { (self.nccl).ncclCommRegister(newest.handle, address, bytes, &mut made) }?;
            newest.registrations.push(made);
        }
        Ok(())
    }

    fn train(&mut self, training: Training) -> Result<()> {
        extern "C" fn sleep(microseconds: usize) {
            thread::sleep(Duration::from_micros(microseconds as u64));
        }
        let rank = self.newest()?.rank;
        for round in 0..training.steps {
            self.prepare(training.work, round)?;
            match training
                .lateness
                .filter(|it| it.rank == rank && now() >= it.from)
            {
                Some(late) if late.is_on_gpu => {
                    let time = late.time.as_micros() as usize;
                    // SAFETY: the stream is live, and the function takes any number.
                    unsafe { self.cuda.cudaLaunchHostFunc(self.stream, sleep, time) }?;
                }
                Some(late) => thread::sleep(late.time),
                None => {}
            }
            self.run(training.patience)?;
            self.check()?;
        }
        Ok(())
    }

    fn prepare(&mut self, work: Work, round: usize) -> Result<()> {
        let &Communicator { rank, ranks, .. } = self.newest()?;
        let share = Share {
            work,
            round,
            rank,
            ranks,
        };
        let input = share.input();
        let output = vec![UNWRITTEN; share.stride() * share.work.times];
        self.reserve(size_of_val(&*input), size_of_val(&*output))?;
        for (buffer, values) in [(self.input, input), (self.output, output)] {
            let (from, bytes) = (values.as_ptr().expose_provenance(), size_of_val(&*values));
            // SAFETY: both ranges have that many bytes.
            unsafe { self.cuda.cudaMemcpy(buffer.address, from, bytes, TO_DEVICE) }?;
        }
        self.prepared = Some(share);
        // SAFETY: it takes no arguments.
        unsafe { self.cuda.cudaDeviceSynchronize() }
    }

    fn run(&self, patience: Duration) -> Result<[Duration; 2]> {
        let share = self.prepared.context("nothing is prepared")?;
        let (communicator, start) = (self.newest()?.handle, now());
        for launch in 0..share.work.times {
            let input = self.input.address + share.shift(launch) * size_of::<f32>();
            let output = self.output.address + launch * share.stride() * size_of::<f32>();
            // SAFETY: the communicator is live, and `prepare` has sized the buffers.
            unsafe { self.launch(&share, communicator, input, output) }?;
        }
        while !self.is_done(communicator)? {
            if now() - start > patience {
                // SAFETY: it takes no arguments. A real GPU lacks it.
                let _ = unsafe { self.cuda.stand_in_describe_kernels() };
                bail!(Failure::Stuck);
            }
            thread::sleep(PAUSE);
        }
        Ok([start, now()])
    }

    /// # Safety
    /// `comm` must be live, and both buffers large enough for the share.
    unsafe fn launch(&self, share: &Share, comm: Handle, from: Handle, to: Handle) -> Result<()> {
        let (nccl, stream, count) = (self.nccl, self.stream, share.count());
        // SAFETY: the caller's promise.
        unsafe {
            // Each exchange is of one part, with the ranks to which it goes and from which it comes.
            let exchange = |exchanges: &[[usize; 3]]| {
                nccl.ncclGroupStart()?;
                for &[part, target, source] in exchanges {
                    let offset = part * count * size_of::<f32>();
                    nccl.ncclSend(from + offset, count, FLOAT, target as c_int, comm, stream)?;
                    nccl.ncclRecv(to + offset, count, FLOAT, source as c_int, comm, stream)?;
                }
                nccl.ncclGroupEnd()
            };
            match share.work.operation {
                Operation::Allreduce => {
                    nccl.ncclAllReduce(from, to, count, FLOAT, SUM, comm, stream)
                }
                Operation::ReduceScatter => {
                    nccl.ncclReduceScatter(from, to, count, FLOAT, SUM, comm, stream)
                }
                Operation::Allgather => nccl.ncclAllGather(from, to, count, FLOAT, comm, stream),
                Operation::Broadcast => {
                    nccl.ncclBroadcast(from, to, count, FLOAT, share.root() as c_int, comm, stream)
                }
                Operation::SendRecv => {
                    exchange(&[[0, (share.rank + 1) % share.ranks, share.previous()]])
                }
                Operation::AllToAll => exchange(&Vec::from_iter((0..share.ranks).map(|n| [n; 3]))),
            }
        }
    }

    /// As PyTorch's watchdog does, it also asks NCCL for an error that would leave the kernel waiting.
    fn is_done(&self, communicator: Handle) -> Result<bool> {
        let mut code = 0;
        // SAFETY: the stream and the communicator are live, and the output is valid.
        let query = unsafe {
            self.nccl.ncclCommGetAsyncError(communicator, &mut code)?;
            self.cuda.cudaStreamQuery(self.stream)
        };
        ensure!(code == 0, Failure::Code("the operation".into(), code));
        match query.map_err(Failure::from) {
            Ok(()) => Ok(true),
            Err(Failure::Code(_, NOT_READY)) => Ok(false),
            Err(failure) => bail!(failure),
        }
    }

    fn check(&mut self) -> Result<()> {
        let share = self.prepared.take().context("nothing has run")?;
        let mut results = vec![0f32; share.stride() * share.work.times];
        let (to, bytes) = (
            results.as_mut_ptr().expose_provenance(),
            size_of_val(&*results),
        );
        // SAFETY: both ranges have that many bytes.
        unsafe {
            self.cuda
                .cudaMemcpy(to, self.output.address, bytes, TO_HOST)
        }?;
        let error = share.find_error(&results);
        error.map_or(Ok(()), |error| bail!(Failure::WrongData(error)))
    }
}
