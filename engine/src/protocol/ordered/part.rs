//! The parts of this rank's tasks: staged as they come, and bound when a host asks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use rustix::io::Errno;

use super::{Call, Content, PartStep, Placing, Written, removed};
use crate::format::Writer;
use crate::format::frame::Block;
use crate::protocol::message::{Reply, Request};
use crate::protocol::stage::Extent;
use crate::protocol::{Core, MAX_BLOCK, Outcome};
use crate::{Error, RankId, Result};

/// Parts on one rank at once.
const MAX_PARTS: usize = 4096;
/// Blocks in a part: 1 TiB of full ones. One reply must list them all.
const MAX_BLOCKS: usize = 1 << 18;

#[derive(Default)]
pub struct Parts {
    table: RefCell<BTreeMap<u64, Rc<Part>>>,
    /// The rank is stopping, and has dropped what its parts had staged.
    closed: Cell<bool>,
    /// By the numbers of the offers that stand.
    pub(super) offered: RefCell<BTreeMap<u64, Rc<Part>>>,
}

#[derive(Default)]
pub(super) struct Part {
    /// With offsets from the start of the part.
    blocks: RefCell<Vec<(Block, Rc<Extent>)>>,
    crc: RefCell<crc32fast::Hasher>,
    pub cancelled: Cell<bool>,
    /// The host and the number of the offer that stands, and what that is bound to.
    pub offer: Cell<Option<(RankId, u64)>>,
    pub bond: Cell<Option<Bond>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bond {
    Placed(Placing),
    Promised(u64),
}

impl Part {
    fn len(&self) -> u64 {
        self.blocks.borrow().last().map_or(0, |(block, _)| block.offset + u64::from(block.len))
    }
}

pub(super) fn cancelled() -> Error {
    Error::new(Errno::CANCELED, "the part was withdrawn")
}

impl Core {
    pub(in crate::protocol) async fn step_part(
        self: &Rc<Self>,
        id: u64,
        step: PartStep,
    ) -> Result<Outcome> {
        let outcome = match step {
            PartStep::Stage(bytes) => match self.stage_part(&*self.part(id)?, bytes).await {
                Ok(()) => return Ok(Outcome::Done),
                Err(error) => Err(error),
            },
            PartStep::Write { seat, timeout, key, stream, pid } => {
                let part = self.part(id)?;
                let written = Written {
                    len: part.len(),
                    crc: part.crc.take().finalize(),
                    blocks: part.blocks.borrow().len() as u32,
                    writer: Writer { pid, task: Some(seat.task) },
                    host: self.host.name.clone(),
                };
                let member = self.members.borrow().get(&(key, stream)).cloned();
                let writing = async move {
                    let member = member.ok_or_else(removed)?;
                    // The host's barrier would go on without this rank's records, if it missed the cut.
                    self.sync_stream(&member).await?;
                    self.contribute(&part, seat, Content::Write(member.file(), written), timeout)
                        .await
                };
                writing.await
            }
            PartStep::Read { seat, timeout, pointer, want, len } => {
                let content = Content::Read { pointer, want, len };
                self.contribute(&self.part(id)?, seat, content, timeout).await
            }
            PartStep::Cancel => {
                let part = self.parts.table.borrow().get(&id).cloned();
                part.inspect(|part| self.cancel_part(part));
                Ok(Outcome::Done)
            }
        };
        self.parts.table.borrow_mut().remove(&id);
        if !matches!(outcome, Ok(Outcome::Range { .. })) {
            self.shrink_stage().await;
        }
        outcome
    }

    fn part(&self, id: u64) -> Result<Rc<Part>> {
        let mut table = self.parts.table.borrow_mut();
        if self.parts.closed.get() {
            return Err(Error::new(Errno::SHUTDOWN, "the rank is shutting down"));
        }
        if table.len() >= MAX_PARTS && !table.contains_key(&id) {
            return Err(Error::new(
                Errno::BUSY,
                format!("{MAX_PARTS} parts are waiting on this rank"),
            ));
        }
        Ok(table.entry(id).or_default().clone())
    }

    async fn stage_part(&self, part: &Part, bytes: Bytes) -> Result<()> {
        assert!(bytes.len() as u64 <= MAX_BLOCK, "a part is staged block by block");
        if part.blocks.borrow().len() >= MAX_BLOCKS {
            return Err(Error::new(Errno::FBIG, "a part may have at most 1 TiB"));
        }
        let (block, extent) = self.allocate_block(part.len(), &bytes).await;
        self.write_stage(vec![(extent.clone(), bytes)]).await?;
        let crc = crc32fast::Hasher::new_with_initial_len(block.crc, block.len.into());
        part.crc.borrow_mut().combine(&crc);
        part.blocks.borrow_mut().push((block, extent));
        Ok(())
    }

    fn cancel_part(self: &Rc<Self>, part: &Part) {
        part.cancelled.set(true);
        if let Some((host, number)) = part.offer.get().filter(|_| part.bond.get().is_none()) {
            self.tell(host, Request::Round(Call::Leave(number)));
        }
    }

    pub(in crate::protocol) fn cancel_parts(self: &Rc<Self>) {
        self.parts.closed.set(true);
        self.parts.table.take().values().for_each(|part| self.cancel_part(part));
    }

    pub(super) fn standing(&self, offer: u64) -> Result<Rc<Part>> {
        let part = self.parts.offered.borrow().get(&offer).cloned();
        part.filter(|part| !part.cancelled.get()).ok_or_else(withdrawn)
    }

    /// An offer is bound once. Only a repeat of the same request succeeds again.
    pub(super) fn bind(&self, offer: u64, bond: Bond) -> Result<Rc<Part>> {
        let part = self.standing(offer)?;
        if part.bond.get().is_some_and(|earlier| earlier != bond) {
            return Err(withdrawn());
        }
        part.bond.set(Some(bond));
        Ok(part)
    }

    /// Makes this rank an aggregator of the epoch, with the part as its share.
    pub(super) fn place(
        self: &Rc<Self>,
        offer: u64,
        placing: Placing,
        offset: u64,
    ) -> Result<Reply> {
        let part = self.bind(offer, Bond::Placed(placing))?;
        if part.len() == 0 {
            return Ok(Reply::Done);
        }
        let hold = self.hold(placing.file, placing.epoch, placing.epoch);
        let place = |(block, extent): &(Block, Rc<Extent>)| {
            hold.keep(extent.clone());
            Block { offset: offset + block.offset, ..*block }
        };
        let blocks: Vec<Block> = part.blocks.borrow().iter().map(place).collect();
        hold.blocks.replace(blocks.clone());
        Ok(Reply::Staged { ticket: hold.ticket, blocks })
    }
}

fn withdrawn() -> Error {
    Error::new(Errno::AGAIN, "it has withdrawn its part")
}
