//! The files that this process serves.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::file::File;
use super::mount::Order;
use super::sys::{Mutex, outermost};

/// Further files are the library's.
const MAX_FILES: usize = 256;
/// In place of a handle: a file is being opened.
const CLAIMED: usize = 1;

pub struct Slot {
    handle: AtomicUsize,
    pub order: Order,
    file: Mutex<core::mem::MaybeUninit<File>>,
}

/// All zeros, so that a program without MPI pays nothing for it.
static SLOTS: [Slot; MAX_FILES] = [const {
    Slot {
        handle: AtomicUsize::new(0),
        order: Order::new(),
        file: Mutex::new(core::mem::MaybeUninit::zeroed()),
    }
}; _];
static EVER_USED: AtomicUsize = AtomicUsize::new(0);

fn used() -> impl Iterator<Item = &'static Slot> {
    SLOTS.iter().take(EVER_USED.load(Acquire))
}

/// See [`Order::fence`].
#[inline]
pub fn fence() {
    used().for_each(|slot| slot.order.fence());
}

pub fn claim() -> Option<&'static Slot> {
    let takes = |slot: &Slot| slot.handle.compare_exchange(0, CLAIMED, Acquire, Relaxed).is_ok();
    let number = SLOTS.iter().position(takes)?;
    EVER_USED.fetch_max(number + 1, Release);
    Some(&SLOTS[number])
}

impl Slot {
    /// Ends a claim.
    pub fn fill(&self, file: Option<File>) {
        let handle = file.map_or(0, |file| self.file.with(|place| place.write(file).handle));
        self.handle.store(handle, Release);
    }
}

fn find(handle: usize) -> Option<&'static Slot> {
    used().find(|slot| handle > CLAIMED && slot.handle.load(Acquire) == handle)
}

/// None if the file is not served, or if the call comes from within one that is.
#[inline]
pub fn with<T>(handle: usize, job: impl FnOnce(&mut File) -> T) -> Option<T> {
    let slot = find(handle)?;
    // SAFETY: a slot with a handle has its file, and MPI forbids closing one that is in use.
    outermost(|| slot.file.with(|file| job(unsafe { file.assume_init_mut() })))
}

/// The same, from within a call on another file.
pub fn within<T>(handle: usize, job: impl FnOnce(&mut File) -> T) -> Option<T> {
    // SAFETY: as above.
    Some(find(handle)?.file.with(|file| job(unsafe { file.assume_init_mut() })))
}

/// The same, for the last use of the file.
pub fn take<T>(handle: usize, job: impl FnOnce(File) -> T) -> Option<T> {
    let slot = find(handle)?;
    outermost(|| {
        slot.handle.store(CLAIMED, Release);
        // SAFETY: as above, and nothing finds it any more.
        let outcome = job(slot.file.with(|file| unsafe { file.assume_init_read() }));
        slot.fill(None);
        outcome
    })
}
