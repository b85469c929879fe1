//! How a process gets a slot in a lane: an `ioctl` on the descriptor that it appends to.
//!
//! An `ioctl` cannot return a descriptor, and the writer may be unable to enter the journal directory.
//! So the daemon sends a new lane, and its pulse, to a socket that the request names.

/// `_IOWR(0xb9, 1, Message)`. Another layout, of the message or of a lane, takes another number.
pub const IOCTL: u32 = 3 << 30 | (MESSAGE_LEN as u32) << 16 | 0xb9 << 8 | 1;
pub const MESSAGE_LEN: usize = 32;

/// The bits of the *pulse* that hold the id of a daemon's thread. The kernel clears them as it dies.
pub const ALIVE: u32 = 0x3fff_ffff;

pub type Message = [u8; MESSAGE_LEN];

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The lane that the process has, or zero.
    pub lane: u64,
    /// If not zero, asks for a new lane to be sent to [`socket_name`] of this.
    pub socket: u64,
    /// The length of a record that the lane should have room for.
    pub room: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Grant {
    /// Zero if the process must ask for a new lane. It is secret, and is the datagram that brings one.
    pub lane: u64,
    pub slot: u8,
    /// Zero while another of the process's threads is inside a `write` to the descriptor.
    pub token: u32,
    /// The daemon's `CLOCK_BOOTTIME`.
    pub now: i64,
}

fn pack(words: [u64; 4]) -> Message {
    core::array::from_fn(|at| words[at / 8].to_ne_bytes()[at % 8])
}

fn unpack(message: &Message) -> [u64; 4] {
    core::array::from_fn(|at| u64::from_ne_bytes(message.as_chunks().0[at]))
}

impl Request {
    pub fn encode(self) -> Message {
        pack([self.lane, self.socket, self.room, 0])
    }

    pub fn decode(message: &Message) -> Self {
        let [lane, socket, room, _] = unpack(message);
        Self { lane, socket, room }
    }
}

impl Grant {
    pub fn encode(self) -> Message {
        pack([self.lane, self.slot.into(), self.token.into(), self.now as u64])
    }

    pub fn decode(message: &Message) -> Self {
        let [lane, slot, token, now] = unpack(message);
        Self { lane, slot: slot as u8, token: token as u32, now: now as i64 }
    }
}

/// A name in the abstract namespace. The prefix keeps a caller from aiming the daemon at other sockets.
pub fn socket_name(number: u64) -> [u8; 27] {
    let digit = |at: usize| b"0123456789abcdef"[(number >> (4 * (26 - at)) & 15) as usize];
    core::array::from_fn(|at| b"plait-lane-".get(at).copied().unwrap_or_else(|| digit(at)))
}
