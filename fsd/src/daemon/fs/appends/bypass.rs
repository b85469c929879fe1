//! Serves the library that `plait exec` preloads. Its authority is the descriptor that it asks through.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use plaitfs_engine::format::Writer;
use plaitfs_engine::journal::Applicant;
use plaitfs_engine::{FileKey, Result};
use plaitfs_lanes::grant::{Message, Request, socket_name};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};

use super::{Appender, Appends};
use crate::fs::Caller;

impl Appends {
    /// Sends a file's writers back through the kernel.
    pub fn revoke(&self, key: FileKey) {
        self.journal.revoke_file(key);
    }

    pub fn grant(&self, caller: &Caller, handle: &Appender, message: &Message) -> Result<Message> {
        let (request, caller) = (Request::decode(message), *caller);
        // A thread outside our pid namespace cannot be told from another.
        let suits = !handle.node.is_privileged() && caller.thread != 0;
        let (_, stream) = handle.stream().filter(|_| suits).ok_or(Errno::PERM)?;
        self.call_has_returned(&caller, &handle.node);
        let task = handle.task();
        let applicant = Applicant {
            stream,
            handle: handle.id,
            records: handle.records(),
            process: self.writers.process(&caller),
            writer: Box::new(move || {
                let writer = caller.identify();
                Writer { task: task.or(writer.task), ..writer }
            }),
        };
        let (grant, lane) = self.journal.grant(request, applicant)?;
        if let Some(lane) = lane {
            self.send(&lane, grant.lane, request.socket)?;
        }
        Ok(grant.encode())
    }

    fn send(&self, lane: &File, id: u64, socket: u64) -> Result<()> {
        let files = [lane.as_fd(), self.pulse.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg_addr(
            UnixDatagram::unbound()?,
            &SocketAddrUnix::new_abstract_name(&socket_name(socket))?,
            &[IoSlice::new(&id.to_ne_bytes())],
            &mut rights,
            SendFlags::DONTWAIT,
        )?;
        Ok(())
    }
}
