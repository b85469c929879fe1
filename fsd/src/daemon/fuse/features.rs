//! What is asked of the kernel, and what is done without it on one that lacks a feature.

use std::sync::Arc;

use fuser::{FopenFlags, INodeNo, InitFlags, KernelConfig, Notifier};

use super::Adapter;

/// The most that a request holds: with `FUSE_MAX_PAGES`, and before Linux 4.20.
const MAX_REQUEST: usize = 1 << 20;
const OLD_MAX_PAGES: usize = 32;

/// The kernel's cache would split writes at pages, and could show zeros at the end of a growing file.
/// Before Linux 6.6 a shared mapping needs it, so there it is kept for files that nobody appends to.
pub fn caching(direct_mmap: bool, merging: bool) -> FopenFlags {
    if direct_mmap || merging { FopenFlags::FOPEN_DIRECT_IO } else { FopenFlags::empty() }
}

impl Adapter {
    pub(super) fn negotiate(&mut self, config: &mut KernelConfig) -> std::io::Result<()> {
        let mut wanted = InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
            | InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_POSIX_LOCKS;
        wanted.set(InitFlags::FUSE_POSIX_ACL, self.fs.names.is_site_wide());
        let offered = config.capabilities();
        config
            .add_capabilities(wanted & offered)
            .map_err(|refused| std::io::Error::other(format!("{refused:?}")))?;
        self.direct_mmap = offered.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        // An older kernel may believe a reply that was on its way during the recall.
        if self.direct_mmap {
            let notifier = Arc::downgrade(&self.notifier);
            self.fs.files.recall_by(move |node| {
                let recall = |it: &Notifier| it.inval_inode(INodeNo(node), -1, 0);
                Ok(notifier.upgrade().and_then(|it| it.get().map(recall)).unwrap_or(Ok(()))?)
            });
        }

        let mut max_pages = OLD_MAX_PAGES;
        if offered.contains(InitFlags::FUSE_MAX_PAGES) {
            max_pages = max_pages.max(MAX_REQUEST / rustix::param::page_size());
        }
        let max_write = self.fs.appends.set_max_pages(max_pages) as u32;
        config
            .set_max_write(max_write)
            .map_err(|_| std::io::Error::other("max_write is out of range"))?;
        Ok(())
    }
}
