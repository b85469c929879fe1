//! A FUSE filesystem that acknowledges writes and keeps nothing: the cost of FUSE itself.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyEntry, ReplyOpen, ReplyWrite, Request,
    WriteFlags,
};
use plaitfs_tests::{Cluster, mounts, wait_until};

const TTL: Duration = Duration::from_secs(3600);

/// Mounts one, served by a process of its own that ends with the cluster.
pub fn mount(cluster: &Cluster, threads: usize) -> PathBuf {
    let mountpoint = cluster.root().join(crate::measure::fresh_name());
    std::fs::create_dir(&mountpoint).unwrap();
    let mut server = cluster.command(std::env::current_exe().unwrap());
    let mut server =
        server.arg("--null-fs").arg(&mountpoint).arg(threads.to_string()).spawn().unwrap();
    std::thread::spawn(move || server.wait());
    wait_until("the null filesystem is mounted", || mounts::is_mounted(&mountpoint));
    mountpoint
}

/// Takes the mountpoint and the number of threads.
pub fn serve(arguments: &[String]) {
    let mut config = fuser::Config::default();
    config.n_threads = Some(arguments[1].parse().unwrap());
    fuser::mount(NullFs, &arguments[0], &config).unwrap();
}

/// Every name is the same empty file.
struct NullFs;

fn attributes(ino: INodeNo) -> FileAttr {
    FileAttr {
        ino,
        size: 0,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile },
        perm: 0o777,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

impl Filesystem for NullFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        // Saves a request per write, on kernels that have it.
        let _ = config.add_capabilities(InitFlags::FUSE_HANDLE_KILLPRIV_V2);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&TTL, &attributes(INodeNo(2)), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&TTL, &attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        reply.written(data.len() as u32);
    }
}
