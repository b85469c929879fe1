//! Between fuser's types and the filesystem's.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo, TimeOrNow};
use rustix::fs::{self, StatxTimestamp, Timespec};

use crate::fs::Attr;

pub fn file_type(kind: fs::FileType) -> FileType {
    match kind {
        fs::FileType::Directory => FileType::Directory,
        fs::FileType::Symlink => FileType::Symlink,
        fs::FileType::Fifo => FileType::NamedPipe,
        fs::FileType::Socket => FileType::Socket,
        fs::FileType::CharacterDevice => FileType::CharDevice,
        fs::FileType::BlockDevice => FileType::BlockDevice,
        fs::FileType::RegularFile | fs::FileType::Unknown => FileType::RegularFile,
    }
}

fn system_time(time: StatxTimestamp) -> SystemTime {
    let seconds = Duration::from_secs(time.tv_sec.unsigned_abs());
    let whole = if time.tv_sec < 0 {
        UNIX_EPOCH.checked_sub(seconds)
    } else {
        UNIX_EPOCH.checked_add(seconds)
    };
    whole
        .and_then(|whole| whole.checked_add(Duration::from_nanos(time.tv_nsec.into())))
        .unwrap_or(UNIX_EPOCH)
}

pub fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let since = |time: SystemTime, origin| {
        time.duration_since(origin).ok().and_then(|span| Timespec::try_from(span).ok())
    };
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => {
            since(time, UNIX_EPOCH).unwrap_or_else(|| -since(UNIX_EPOCH, time).unwrap_or_default())
        }
    }
}

pub fn file_attr(Attr { id, stat }: &Attr) -> FileAttr {
    FileAttr {
        ino: INodeNo(*id),
        size: stat.stx_size,
        blocks: stat.stx_blocks,
        atime: system_time(stat.stx_atime),
        mtime: system_time(stat.stx_mtime),
        ctime: system_time(stat.stx_ctime),
        crtime: system_time(stat.stx_btime),
        kind: file_type(fs::FileType::from_raw_mode(stat.stx_mode.into())),
        perm: stat.stx_mode & 0o7777,
        nlink: stat.stx_nlink,
        uid: stat.stx_uid,
        gid: stat.stx_gid,
        rdev: fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor) as u32,
        // Buffered I/O sizes its calls by this, and each call is a round trip to the daemon.
        blksize: stat.stx_blksize.max(64 << 10),
        flags: 0,
    }
}
