//! This process's lanes, one for each mount, and the lock that makes its threads one writer.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::descriptors::{self, Attached};
use super::real;
use super::sys::{self, IoVec, PROT_READ, PROT_WRITE, Rights};
use plaitfs_lanes::grant::{ALIVE, Grant, IOCTL, Request, socket_name};
use plaitfs_lanes::ring::{MAPPED_LEN, Ring};

/// Appends to further mounts go through the kernel.
const MAX_MOUNTS: usize = 8;
/// A thread that finds the lock taken spins, then yields, and then goes through the kernel.
const SPINS: u32 = 50;
const YIELDS: u32 = 2000;
const PULSE_LEN: usize = size_of::<AtomicU32>();

#[derive(Clone, Copy)]
struct Lane {
    id: u64,
    device: u32,
    ring: Ring,
    pulse: NonNull<AtomicU32>,
}

pub struct Lanes([Option<Lane>; MAX_MOUNTS]);

struct Locked {
    /// A thread, or zero.
    holder: AtomicUsize,
    lanes: UnsafeCell<Lanes>,
}

// SAFETY: only the holder reaches the lanes.
unsafe impl Sync for Locked {}

static LOCKED: Locked =
    Locked { holder: AtomicUsize::new(0), lanes: UnsafeCell::new(Lanes([None; MAX_MOUNTS])) };

/// Gives None in a signal handler that interrupted the holder, or if the holder takes long.
#[inline]
pub fn with<T>(job: impl FnOnce(&mut Lanes) -> T) -> Option<T> {
    let (me, mut tries) = (sys::pthread_self(), 0);
    while let Err(holder) = LOCKED.holder.compare_exchange(0, me, Acquire, Relaxed) {
        tries += 1;
        match tries {
            _ if holder == me || tries > YIELDS => return None,
            ..SPINS => core::hint::spin_loop(),
            _ => _ = sys::sched_yield(),
        }
    }
    // SAFETY: this thread holds the lock.
    let outcome = job(unsafe { &mut *LOCKED.lanes.get() });
    LOCKED.holder.store(0, Release);
    Some(outcome)
}

/// In a forked child, which has none of its parent's lanes mapped.
pub fn disown() {
    let interrupted = LOCKED.holder.load(Relaxed) == sys::pthread_self();
    // SAFETY: the child has one thread.
    for lane in unsafe { &mut (*LOCKED.lanes.get()).0 }.iter_mut().filter_map(Option::take) {
        if interrupted {
            // A signal handler has forked, and returns to a write, which must fail rather than fault.
            let kind = sys::MAP_PRIVATE | sys::MAP_ANONYMOUS | sys::MAP_FIXED;
            for (at, len) in lane.mappings() {
                // SAFETY: nothing is mapped there.
                unsafe { sys::mmap(at, len, PROT_READ | PROT_WRITE, kind, -1, 0) };
            }
            lane.ring.close();
        }
    }
    LOCKED.holder.store(0, Relaxed);
}

impl Lane {
    fn mappings(&self) -> [(*mut u8, usize); 2] {
        [(self.ring.base().as_ptr(), MAPPED_LEN), (self.pulse.as_ptr().cast(), PULSE_LEN)]
    }

    fn is_served(&self) -> bool {
        // SAFETY: it is mapped for as long as the lane is listed.
        unsafe { self.pulse.as_ref() }.load(Relaxed) & ALIVE != 0
    }
}

impl Lanes {
    /// None once the daemon is dead.
    pub fn ring(&self, number: u8) -> Option<Ring> {
        self.0.get(usize::from(number))?.filter(Lane::is_served).map(|lane| lane.ring)
    }

    /// Gets a slot for a descriptor, in a lane that has room for a record of so many bytes.
    pub fn attach(&mut self, fd: c_int, device: u32, room: usize) -> Option<Attached> {
        self.discard(|lane| !lane.is_served() || lane.ring.is_closed());
        let mut number = self.0.iter().position(|lane| lane.is_some_and(|it| it.device == device));
        let lane = number.and_then(|number| self.0[number]).map_or(0, |lane| lane.id);
        let mut grant = ask(fd, Request { lane, socket: 0, room: room as u64 })?;
        if grant.lane == 0 {
            self.discard(|lane| lane.device == device);
            number = self.0.iter().position(Option::is_none);
            let vacancy = &mut self.0[number?];
            let socket =
                Descriptor(sys::socket(sys::AF_UNIX, sys::SOCK_DGRAM | sys::SOCK_CLOEXEC, 0));
            grant = ask(fd, Request { lane: 0, socket: listen(&socket)?, room: room as u64 })?;
            *vacancy = Some(receive(&socket, grant.lane, device)?);
        }
        Some(Attached { lane: number? as u8, slot: grant.slot, token: grant.token, moved: false })
    }

    fn discard(&mut self, chosen: impl Fn(&Lane) -> bool) {
        for (number, place) in (0..).zip(&mut self.0) {
            let Some(lane) = place.take_if(|lane| chosen(lane)) else { continue };
            descriptors::forget_each(|_, attached| attached.lane == number);
            for (at, len) in lane.mappings() {
                // SAFETY: the lane is no longer listed, and the lock is held.
                unsafe { sys::munmap(at, len) };
            }
        }
    }
}

/// The library keeps none, since a program may close or count any.
struct Descriptor(c_int);

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is the library's own, or is -1.
        unsafe { real::close::get()(self.0) };
    }
}

impl Descriptor {
    fn map(&self, len: usize, protection: c_int) -> Option<NonNull<u8>> {
        // SAFETY: the mapping is new. `madvise` refuses the address of a failed one.
        unsafe {
            let at = sys::mmap(null_mut(), len, protection, sys::MAP_SHARED, self.0, 0);
            NonNull::new(at).filter(|_| sys::madvise(at, len, sys::MADV_DONTFORK) == 0)
        }
    }
}

/// Gives None if the daemon refuses, or if its clock is another, as in another time namespace.
fn ask(fd: c_int, request: Request) -> Option<Grant> {
    let (mut message, asked) = (request.encode(), sys::now());
    // SAFETY: the request's number says how long the message is.
    let answered = unsafe { sys::ioctl(fd, IOCTL.into(), &raw mut message) } == 0;
    Some(Grant::decode(&message))
        .filter(|grant| answered && (asked..=sys::now()).contains(&grant.now))
}

fn listen(socket: &Descriptor) -> Option<u64> {
    let number = (sys::getpid() as u64) << 40 ^ sys::now() as u64;
    let address =
        sys::SocketAddress { family: sys::AF_UNIX as u16, first: 0, name: socket_name(number) };
    // SAFETY: the length is that of the address.
    (unsafe { sys::bind(socket.0, &address, size_of_val(&address) as u32) } == 0).then_some(number)
}

/// Anyone can send to the socket, but only the daemon knows the lane's id.
fn receive(socket: &Descriptor, id: u64, device: u32) -> Option<Lane> {
    let mut proof = 0_u64;
    let mut rights = Rights { len: 0, level_and_kind: [0; 2], descriptors: [-1; 2] };
    let buffer = IoVec { base: (&raw mut proof).cast(), len: size_of::<u64>() };
    let mut message = sys::MessageHeader {
        name: [0; 2],
        buffers: &buffer,
        buffer_count: 1,
        control: &raw mut rights,
        control_len: size_of::<Rights>(),
        flags: 0,
    };
    // SAFETY: the header points to live buffers of the lengths that it gives.
    unsafe { sys::recvmsg(socket.0, &mut message, sys::MSG_DONTWAIT | sys::MSG_CMSG_CLOEXEC) };
    let [ring, pulse] = rights.descriptors.map(Descriptor);
    if proof != id {
        return None;
    }
    let pulse = pulse.map(PULSE_LEN, PROT_READ)?;
    let Some(base) = ring.map(MAPPED_LEN, PROT_READ | PROT_WRITE) else {
        // SAFETY: nothing refers to it yet.
        unsafe { sys::munmap(pulse.as_ptr(), PULSE_LEN) };
        return None;
    };
    // SAFETY: it stays mapped until the lane is discarded.
    Some(Lane { id, device, ring: unsafe { Ring::at(base) }, pulse: pulse.cast() })
}
