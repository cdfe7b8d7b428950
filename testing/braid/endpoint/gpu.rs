//! Regions of GPU memory: dma-bufs on the soft fabric, whose addresses kill whoever follows them.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use braid::Memory;
use braid::endpoint::{Access, Atomic, Counter, Envelope, Filter, Region};
use braid_soft_fabric::Fabric;

use crate::ground::{Ground, on};
use crate::pair::*;

struct OnGpu {
    region: Region,
    file: File,
}

impl OnGpu {
    fn holding(bytes: &[u8]) -> Self {
        let (file, mapped) = (
            tempfile::tempfile().unwrap(),
            bytes.len().next_multiple_of(1 << 16),
        );
        file.set_len(mapped as u64).unwrap();
        file.write_all_at(bytes, 0).unwrap();
        let (fd, flags) = (file.as_fd(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the addresses are reserved for ever, and stand for the file.
        let region = unsafe {
            let address = libc::mmap(std::ptr::null_mut(), mapped, libc::PROT_NONE, flags, -1, 0);
            Region::from_raw(
                address as u64,
                bytes.len(),
                Memory::DmaBuf { fd, offset: 0 },
                (),
            )
        };
        let region = region.unwrap();
        Self { region, file }
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.region.len()];
        self.file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }
}

#[test]
fn every_transfer_reaches_gpu_memory_and_is_flushed() {
    on(Ground::SoftFabric, || {
        let (pair, fabric) = (Pair::new(1), Fabric::attach().unwrap());
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let mut flushes = 0;
        for size in [1, 4096, 1 << 20] {
            let bytes = pattern(size, size);
            let (on_host, on_gpu) = (holding(&bytes), OnGpu::holding(&bytes));
            for source in [&on_host, &on_gpu.region] {
                let [put_here, got, received] = [(); 3].map(|()| OnGpu::holding(&vec![0; size]));
                let exposed = pair
                    .far
                    .expose(&put_here.region, Access::ReadWrite)
                    .unwrap();
                let (place, back) = (exposed.key().at(0), blank(size));
                let put = near.put(to, place, &[source.all()], None).unwrap();
                done(&mut near, put);
                let receive = far
                    .receive(Filter::PLAIN, &[received.region.all()])
                    .unwrap();
                let operations = [
                    near.get(to, place, &[got.region.all()]),
                    near.get(to, place, &[back.all()]),
                    near.send(to, Envelope::PLAIN.with_data(5), &[source.all()]),
                ];
                for operation in operations {
                    done(&mut near, operation.unwrap());
                }
                let message = done(&mut far, receive);
                let seen = (message.length, message.peer, message.data);
                assert_eq!(seen, (size, Some(pair.to_near.context(0)), Some(5)));
                assert!(
                    [put_here, got, received]
                        .iter()
                        .all(|gpu| gpu.contents() == bytes)
                );
                assert!(contents(&back) == bytes);
                flushes += 3;
                assert_eq!(fabric.counters().reads[0], flushes);
            }
        }
        // Twelve gets and six puts: the far context's copies to its own GPU are not among them.
        assert_eq!(counted(&mut far, Counter::Served, 18), (18, 0));

        let target = OnGpu::holding(&[0; 8]);
        let exposed = pair.far.expose(&target.region, Access::ReadWrite).unwrap();
        near.inject_put(to, exposed.key().at(2), b"gpu", Some(1))
            .unwrap();
        assert_eq!(far.wait_any(PATIENCE).unwrap().data, Some(1));
        assert_eq!(target.contents(), b"\0\0gpu\0\0\0");
        let add = near.atomic(to, exposed.key().at(0), Atomic::Sum, &[1u64]);
        says(add.unwrap_err(), "only on host memory");
        says(target.region.read(0, &mut [0]).unwrap_err(), "GPU memory");

        let mut disguised = exposed.key().to_bytes();
        disguised[7] = 0;
        let place = braid::endpoint::Key::from_bytes(&disguised).unwrap().at(0);
        let small = blank(8);
        let operations = [
            near.put(to, place, &[small.all()], None),
            near.get(to, place, &[small.all()]),
            near.atomic(to, place, Atomic::Sum, &[1u64]),
        ];
        for operation in operations {
            says(
                failed(&mut near, operation.unwrap()),
                "the region is GPU memory",
            );
        }
    });
}

#[test]
fn tcp_refuses_gpu_memory() {
    on(Ground::Tcp, || {
        let (endpoint, gpu) = (endpoint(1), OnGpu::holding(&[0; 8]));
        let mut context = endpoint.context(0).unwrap();
        says(
            endpoint.expose(&gpu.region, Access::Read).unwrap_err(),
            "only host memory",
        );
        says(
            context
                .receive(Filter::PLAIN, &[gpu.region.all()])
                .unwrap_err(),
            "only host memory",
        );
    });
}
