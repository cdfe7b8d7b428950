//! The `cast` policy's log, in IB-CAST's format.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Doing, Result};

/// One lane's line of a record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LaneWeights {
    pub lowest: f64,
    pub current: f64,
    pub highest: f64,
    pub rtt_ns: f64,
}

pub struct WeightLog {
    file: File,
    warned: AtomicBool,
}

impl WeightLog {
    pub fn create(directory: &Path) -> Result<Self> {
        let name = format!(
            "cast_log_{}_{}",
            crate::machine::host_name(),
            std::process::id()
        );
        let path = directory.join(name);
        // Its name can be foreseen, and its directory may be everyone's.
        let mut options = File::options();
        options.write(true).create(true).truncate(true);
        // Appending lets a rotation empty it without leaving a hole.
        options.custom_flags(libc::O_NOFOLLOW | libc::O_APPEND);
        let file = options.open(&path);
        let file = file.doing(format_args!("open the weight log {path:?}"))?;
        Ok(Self {
            file,
            warned: AtomicBool::new(false),
        })
    }

    /// `members` are the device's, each a name and its index among all devices. Each lane
    /// comes with its member.
    pub fn append<'a>(
        &self,
        connection: u64,
        members: &[(&str, usize)],
        lanes: impl ExactSizeIterator<Item = (usize, &'a LaneWeights)>,
    ) {
        let mut record = format!(
            "comm {connection:#x}: num qp's {} ndevs {}\n",
            lanes.len(),
            members.len()
        );
        for (lane, (member, weights)) in lanes.enumerate() {
            let LaneWeights {
                lowest,
                current,
                highest,
                rtt_ns,
            } = weights;
            let (name, index) = &members[member];
            let micros = rtt_ns / 1000.0;
            let _ = writeln!(
                record,
                "  qp[{lane:02}]: dev[{member}]={name} (ibDev {index}): minW={lowest:.4} \
                 curW={current:.4} maxW={highest:.4} lat={micros:.2}us"
            );
        }
        // One write, so that the records of several connections do not mix.
        if let Err(cause) = (&self.file).write_all(record.as_bytes())
            && !self.warned.swap(true, Ordering::Relaxed)
        {
            log::warn!("cannot write the weight log: {cause}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn it_starts_over_once_rotation_has_emptied_it() {
        let directory = tempfile::tempdir().unwrap();
        let log = WeightLog::create(directory.path()).unwrap();
        let entry = fs::read_dir(&directory).unwrap().next().unwrap().unwrap();
        let record = || {
            let lane = LaneWeights::default();
            log.append(1, &[("mlx5_0", 0)], [(0, &lane)].into_iter());
            fs::read(entry.path()).unwrap()
        };
        let first = record();
        fs::write(entry.path(), "").unwrap();
        assert!(first.starts_with(b"comm 0x1:"));
        assert_eq!(record(), first);
    }

    #[test]
    fn a_link_in_its_place_is_not_followed() {
        let directory = tempfile::tempdir().unwrap();
        drop(WeightLog::create(directory.path()).unwrap());
        let log = fs::read_dir(&directory).unwrap().next().unwrap().unwrap();
        let other = directory.path().join("other");
        fs::write(&other, "kept").unwrap();
        fs::remove_file(log.path()).unwrap();
        std::os::unix::fs::symlink(&other, log.path()).unwrap();
        assert!(WeightLog::create(directory.path()).is_err());
        assert_eq!(fs::read_to_string(other).unwrap(), "kept");
    }
}
