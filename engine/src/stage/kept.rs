//! The bytes of unstaged blocks, which a rank keeps in memory until their epoch is finished.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use bytes::Bytes;

use crate::format::frame::Unstaged;
use crate::runtime::Shared;
use crate::{FileKey, StreamId};

/// A stream's bytes never change, so their file, stream, position and length name them.
type Key = (FileKey, StreamId, u64, u64);

#[derive(Clone)]
pub struct Kept(Shared<State>);

struct State {
    copies: BTreeMap<Key, Weak<Copy>>,
    room: u64,
}

/// It is forgotten on drop.
pub struct Copy {
    kept: Kept,
    key: Key,
    pub bytes: Bytes,
}

impl Kept {
    pub fn new(room: u64) -> Self {
        Self(Shared::new(State { copies: BTreeMap::new(), room }))
    }

    fn get(&self, key: Key) -> Option<Rc<Copy>> {
        self.0.with(|state| state.copies.get(&key)?.upgrade())
    }

    /// None if there is no room.
    pub fn add(&self, file: FileKey, at: &Unstaged, bytes: &Bytes) -> Option<Rc<Copy>> {
        let key @ (.., len) = (file, at.stream, at.position, bytes.len() as u64);
        if let Some(copy) = self.get(key) {
            return Some(copy).filter(|copy| copy.bytes == bytes);
        }
        self.0.with(|state| {
            state.room = state.room.checked_sub(len)?;
            let copy = Rc::new(Copy { kept: self.clone(), key, bytes: bytes.clone() });
            state.copies.insert(key, Rc::downgrade(&copy));
            Some(copy)
        })
    }

    pub fn find(&self, file: FileKey, stream: StreamId, from: u64, len: u64) -> Option<Bytes> {
        self.get((file, stream, from, len)).map(|copy| copy.bytes.clone())
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        self.kept.0.with(|state| {
            state.copies.remove(&self.key);
            state.room += self.bytes.len() as u64;
        });
    }
}
