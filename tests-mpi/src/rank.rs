//! One process of a case.

use std::cell::{OnceCell, RefCell};

use braid_host::abi::HANDLE_BYTES;
use braid_host::{Handle, Plugin, log};
use braid_soft_fabric::Fabric;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

use crate::{Ground, MpiLink, library, nccl, table, until, until_some};

/// Counted, because a test filter that matches nothing also exits with 0.
pub(crate) const PASSED: &str = "[rank passed]";

/// The ends of [`Rank::link`].
pub const RECEIVER: usize = 0;
pub const SENDER: usize = 1;

pub struct Rank {
    pub index: usize,
    pub count: usize,
    pub ground: Ground,
    universe: RefCell<Option<Universe>>,
    plugin: OnceCell<Plugin>,
}

impl Rank {
    pub(crate) fn run(ground: Ground, body: impl FnOnce(&Self)) -> ! {
        // Without unwinding, which would wait for the peer. mpirun then ends the other ranks.
        let describe = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let index = std::env::var("OMPI_COMM_WORLD_RANK").unwrap_or_default();
            eprintln!("rank {index} failed");
            describe(panic);
            exit(1);
        }));
        log::echo(log::WARN);
        raise_file_limit();
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).unwrap();
        let rank = Self {
            index: universe.world().rank() as usize,
            count: universe.world().size() as usize,
            ground,
            universe: Some(universe).into(),
            plugin: OnceCell::new(),
        };
        body(&rank);
        if rank.universe.borrow().is_some() {
            rank.leave_mpi();
        }
        rank.exit()
    }

    /// Loaded and initialised on first use.
    pub fn plugin(&self) -> Plugin {
        *self.plugin.get_or_init(|| match table() {
            Some(version) => nccl::Communicator::new(version, None).plugin,
            // SAFETY: the library is the plugin under test.
            None => unsafe { Plugin::load(library()) }.unwrap(),
        })
    }

    /// A setting for this rank alone. The plugin reads them when it is first used.
    pub fn set(&self, name: &str, value: impl ToString) {
        assert!(self.plugin.get().is_none(), "too late to set {name}");
        // SAFETY: only MPI's threads run yet, and they read their settings when they start.
        unsafe { std::env::set_var(name, value.to_string()) };
    }

    /// Changes the soft fabric once, before any rank goes on.
    pub fn arrange(&self, change: impl FnOnce(&Fabric)) {
        self.barrier();
        if self.index == 0 {
            change(&self.fabric());
        }
        self.barrier();
    }

    /// Panics unless the ground is a soft fabric.
    pub fn fabric(&self) -> Fabric {
        Fabric::attach().unwrap()
    }

    pub fn world(&self) -> SimpleCommunicator {
        self.universe
            .borrow()
            .as_ref()
            .expect("MPI was left")
            .world()
    }

    /// Makes no call to the plugin while it waits.
    #[track_caller]
    pub fn barrier(&self) {
        let mut barrier = Some(self.world().immediate_barrier());
        until("the other ranks", || {
            barrier = barrier.take().and_then(|barrier| barrier.test().err());
            barrier.is_none()
        });
    }

    /// Gives every rank `root`'s value.
    pub fn share<T: Equivalence>(&self, root: usize, mut value: T) -> T {
        self.world()
            .process_at_rank(root as i32)
            .broadcast_into(&mut value);
        value
    }

    /// A connection from [`SENDER`] to [`RECEIVER`].
    pub fn link(&self) -> MpiLink {
        self.connect(SENDER, RECEIVER).expect("a case of two ranks")
    }

    /// As [`Rank::link`], with each end on a device of its choice.
    #[track_caller]
    pub fn link_on(&self, device: i32) -> MpiLink {
        self.try_link(self.plugin(), device).unwrap()
    }

    /// As [`Rank::link`], with each end on a plugin and device of its choice.
    pub fn try_link(&self, plugin: Plugin, device: i32) -> braid_host::Result<MpiLink> {
        if self.index == RECEIVER {
            let (listener, handle) = plugin.listen(device)?;
            self.send_handle(SENDER, &handle);
            until_some("accept", || listener.accept().transpose()).map(MpiLink::from)
        } else {
            let mut handle = self.receive_handle(RECEIVER);
            let attempt = || plugin.connect(device, &mut handle).transpose();
            until_some("connect", attempt).map(MpiLink::from)
        }
    }

    /// This rank's half of a new connection, or `None` at once if it is neither end.
    pub fn connect(&self, from: usize, to: usize) -> Option<MpiLink> {
        let plugin = self.plugin();
        if self.index == to {
            let (listener, handle) = plugin.listen(0).unwrap();
            self.send_handle(from, &handle);
            let comm = until_some("accept", || listener.accept().unwrap());
            listener.close().unwrap();
            Some(comm.into())
        } else if self.index == from {
            let mut handle = self.receive_handle(to);
            Some(until_some("connect", || plugin.connect(0, &mut handle).unwrap()).into())
        } else {
            None
        }
    }

    /// As [`Rank::link`], with all the connections being set up at once.
    pub fn links(&self, count: usize) -> Vec<MpiLink> {
        let plugin = self.plugin();
        let mut attempts: Vec<Box<dyn FnMut() -> Option<MpiLink>>> = Vec::new();
        for _ in 0..count {
            if self.index == RECEIVER {
                let (listener, handle) = plugin.listen(0).unwrap();
                self.send_handle(SENDER, &handle);
                attempts.push(Box::new(move || {
                    listener.accept().unwrap().map(MpiLink::from)
                }));
            } else {
                let mut handle = self.receive_handle(RECEIVER);
                attempts.push(Box::new(move || {
                    plugin.connect(0, &mut handle).unwrap().map(MpiLink::from)
                }));
            }
        }
        let mut links: Vec<Option<MpiLink>> = attempts.iter().map(|_| None).collect();
        until("the connections", || {
            for (link, attempt) in links.iter_mut().zip(&mut attempts) {
                *link = link.take().or_else(attempt);
            }
            links.iter().all(Option::is_some)
        });
        let links = links.into_iter().flatten().zip(0..);
        links.map(|(link, seed)| link.seeded(seed)).collect()
    }

    pub fn send_handle(&self, to: usize, handle: &Handle) {
        self.world().process_at_rank(to as i32).send(&handle.0[..]);
    }

    pub fn receive_handle(&self, from: usize) -> Handle {
        let mut handle = Handle([0; HANDLE_BYTES]);
        self.world()
            .process_at_rank(from as i32)
            .receive_into(&mut handle.0[..]);
        handle
    }

    /// The warnings logged so far, which then no longer fail the case.
    pub fn take_warnings(&self) -> Vec<String> {
        let warnings = log::take()
            .into_iter()
            .filter(|line| line.level == log::WARN);
        warnings.map(|line| line.text).collect()
    }

    /// Takes the warnings, of which there must be one, holding all of `words`.
    #[track_caller]
    pub fn expect_warning(&self, words: &[&str]) {
        let warnings = self.take_warnings();
        assert!(
            matches!(&warnings[..], [only] if words.iter().all(|word| only.contains(word))),
            "expected one warning with {words:?}, not {warnings:?}"
        );
    }

    /// Ends MPI on all ranks, after which one may [`Rank::exit`] while the others go on.
    pub fn leave_mpi(&self) {
        self.barrier();
        drop(self.universe.take());
    }

    /// Ends the process with nothing closed or flushed.
    pub fn exit(&self) -> ! {
        assert_eq!(self.take_warnings(), [""; 0], "unexpected warnings");
        println!("{PASSED}");
        exit(0)
    }

    /// As [`Rank::exit`], but the C library's exit handlers run.
    pub fn exit_through_handlers(&self) -> ! {
        println!("{PASSED}");
        std::process::exit(0)
    }
}

fn exit(status: i32) -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(status) }
}

/// As NCCL does.
fn raise_file_limit() {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        limit.rlim_cur = limit.rlim_max;
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
}
