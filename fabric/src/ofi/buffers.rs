//! Packet buffers that a provider may use behind our back, registered if it asks for that.

use std::{ffi::c_void, ptr};

use plaitfs_libfabric_sys as sys;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::{Object, check};
use crate::{Error, wire::MAX_PACKET};

/// A slot is scratch space for the provider (`fi_context2`), then a packet.
const CONTEXT: usize = size_of::<sys::fi_context2>();
const SLOT: usize = (CONTEXT + MAX_PACKET).next_multiple_of(4096);
pub(super) const SLOTS_PER_BLOCK: usize = 32;
const BLOCK: usize = SLOT * SLOTS_PER_BLOCK;

/// A mapping of slots. Pages cost nothing until a packet reaches them.
struct Block {
    memory: *mut c_void,
    region: Option<Object<sys::fid_mr>>,
}

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: we mapped it, and the endpoint has no operation left on it.
        let _ = unsafe { munmap(self.memory, BLOCK) };
    }
}

/// What `fi_send` and `fi_recv` need to know of a slot.
pub(super) struct Slot {
    pub context: *mut c_void,
    pub packet: *mut u8,
    pub descriptor: *mut c_void,
}

#[derive(Default)]
pub(super) struct Buffers {
    blocks: Vec<Block>,
}

impl Buffers {
    /// Adds [`SLOTS_PER_BLOCK`] slots.
    pub fn grow(
        &mut self,
        mr_mode: u32,
        domain: &Object<sys::fid_domain>,
        endpoint: &Object<sys::fid_ep>,
    ) -> Result<(), Error> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let memory = unsafe { mmap_anonymous(ptr::null_mut(), BLOCK, access, MapFlags::PRIVATE) }
            .map_err(|cause| Error::system("allocate packet buffers", cause))?;
        let mut block = Block { memory, region: None };
        if mr_mode & sys::FI_MR_LOCAL != 0 {
            let (access, key) = ((sys::FI_SEND | sys::FI_RECV).into(), self.blocks.len() as u64);
            // SAFETY: the domain and endpoint are open, and the mapping outlives the region.
            unsafe {
                let region = Object::open("fi_mr_reg (is `ulimit -l` too low?)", |out| {
                    sys::fi_mr_reg(domain.0, memory, BLOCK, access, 0, key, 0, out, ptr::null_mut())
                })?;
                if mr_mode & sys::FI_MR_ENDPOINT != 0 {
                    check("fi_mr_bind", sys::fi_mr_bind(region.0, endpoint.fid(), 0))?;
                    check("fi_mr_enable", sys::fi_mr_enable(region.0))?;
                }
                block.region = Some(region);
            }
        }
        self.blocks.push(block);
        Ok(())
    }

    /// Frees the slots from `count` on, none of which may be in use.
    pub fn truncate(&mut self, count: usize) {
        self.blocks.truncate(count.div_ceil(SLOTS_PER_BLOCK));
    }

    pub fn slot(&self, index: usize) -> Slot {
        let block = &self.blocks[index / SLOTS_PER_BLOCK];
        let context = block.memory.wrapping_byte_add(index % SLOTS_PER_BLOCK * SLOT);
        // SAFETY: the region is open.
        let descriptor = block.region.as_ref().map(|region| unsafe { sys::fi_mr_desc(region.0) });
        let packet = context.wrapping_byte_add(CONTEXT).cast();
        Slot { context, packet, descriptor: descriptor.unwrap_or(ptr::null_mut()) }
    }

    /// The slot that a completion's context belongs to.
    pub fn index_of(&self, context: *mut c_void) -> Option<usize> {
        self.blocks.iter().enumerate().find_map(|(number, block)| {
            let offset = context.addr().checked_sub(block.memory.addr())?;
            (offset < BLOCK).then(|| number * SLOTS_PER_BLOCK + offset / SLOT)
        })
    }
}
