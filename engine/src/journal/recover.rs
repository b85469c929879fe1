//! Reads the segments that an earlier incarnation left.
//!
//! | Found | Meaning | Done |
//! |---|---|---|
//! | no sound header, and no live part after it | a torn tail, or unused room | nothing |
//! | no sound header, with a live part after it | damage | reported |
//! | a sound header on a bad payload | damage | reported |
//! | a spent part | merged | nothing |
//! | the same part twice | killed while gathering | one copy is dropped |
//! | a stub, and parts that it stands for | killed while spilling | those parts are dropped |
//! | a record's first parts sealed, the rest held | killed while sealing | sealed |
//! | held parts | an unfinished line or `close` record | sealed as they are |
//! | held pieces of a call that never returned | a fragment | to `lost+found` |
//! | held parts from before a reboot | their seals may have been lost | to `lost+found` |
//! | a record that lacks a part, or parts of an unknown stream | damage | to `lost+found` |

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::batch;
use super::entry::{ALIGN, HEADER_LEN, Header, Kind, SEGMENT_HEADER, footprint, is_too_new};
use super::lanes::Lanes;
use super::log::{Geometry, Location, Log, Memory, Storage};
use super::spill::Spill;
use super::stream::{Place, Stream};
use super::{Host, Inner, Journal, StreamInfo};
use crate::format::envelope::too_new;
use crate::{Calendar, FileId, RankId, Result, Stamp, StreamId};

/// A place in a segment where records were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage {
    pub segment: u32,
    pub offset: usize,
}

/// The live parts of one stream, as the scan met them.
#[derive(Default)]
struct Found {
    info: Option<StreamInfo>,
    sealed: Vec<Place>,
    /// With each part's draft and number, and whether it is a [`Kind::Piece`].
    held: Vec<((u32, u64), bool, Location)>,
    /// The drafts of which a part has a bad payload.
    broken: BTreeSet<u32>,
}

impl Journal {
    /// Opens a journal on the segments that it had, if any. Their streams wait to be merged by `rank`.
    pub fn open(
        storage: Box<dyn Storage>,
        geometry: Geometry,
        segments: Vec<(u32, Memory)>,
        opener: (RankId, Host, Stamp),
    ) -> Result<(Self, Vec<Damage>)> {
        Self::open_with_lanes(Lanes::default(), storage, geometry, segments, opener)
    }

    pub(super) fn open_with_lanes(
        mut lanes: Lanes,
        storage: Box<dyn Storage>,
        geometry: Geometry,
        segments: Vec<(u32, Memory)>,
        (rank, host, now): (RankId, Host, Stamp),
    ) -> Result<(Self, Vec<Damage>)> {
        let mut log = Log::new(storage, geometry, segments);
        if let Some((number, _)) = log.segments().find(|(_, bytes)| is_too_new(bytes)) {
            return Err(too_new(format_args!("journal segment {number}")));
        }
        lanes.settle_steps(&mut log, &host.boot);
        let (mut found, mut damage) = (BTreeMap::new(), Vec::new());
        for (number, bytes) in log.segments() {
            scan(number, bytes, &mut found, &mut damage);
        }
        for terms in lanes.terms().filter(|terms| terms.floor < 1 << 62) {
            found.entry(terms.info.id.serial).or_default().info.get_or_insert(terms.info);
        }
        // Serials count up from zero, so one that leaves no room to count on was never written.
        found.retain(|serial, _| *serial < 1 << 62);
        let calendar = Arc::<Calendar>::default();
        let mut inner = Inner {
            log,
            lanes,
            host,
            streams: BTreeMap::new(),
            next_serial: found.last_key_value().map_or(0, |(serial, _)| serial + 1),
            open: BTreeMap::new(),
            shut: false,
            woken: BTreeSet::new(),
            waker: Box::new(|| ()),
            appended: (0, 0),
            calendar: calendar.clone(),
            spill_error: None,
        };
        for (serial, found) in found {
            inner.restore(serial, found, rank, now);
        }
        // Segments that hold nothing would otherwise count as in use.
        inner.log.trim();
        inner.replay_lanes(rank);
        let (losses, room, lanes_stirred) = Default::default();
        Ok((Self { losses, calendar, inner: Mutex::new(inner), room, lanes_stirred }, damage))
    }
}

fn scan(segment: u32, bytes: &[u8], found: &mut BTreeMap<u64, Found>, damage: &mut Vec<Damage>) {
    let mut offset = SEGMENT_HEADER.len();
    let mut unreadable_from = None;
    while offset + HEADER_LEN <= bytes.len().min(u32::MAX as usize) {
        let Some((kind, header)) = Header::parse(bytes, offset) else {
            unreadable_from.get_or_insert(offset);
            offset += ALIGN;
            continue;
        };
        let (at, stream) = (
            Location { segment, offset: offset as u32 },
            found.entry(header.serial()).or_default(),
        );
        let payload = &bytes[offset + HEADER_LEN..][..header.len()];
        let sound = || crc32fast::hash(payload) == header.crc();
        if kind == Kind::Stream {
            let info = postcard::from_bytes::<StreamInfo>(payload).ok();
            stream.info = info
                .filter(|info| sound() && info.id.serial == header.serial())
                .or(stream.info.take());
        } else if !header.is_spent() {
            damage.extend(unreadable_from.take().map(|offset| Damage { segment, offset }));
            let seal = header.seal();
            let well_formed = match kind {
                Kind::Batch => {
                    (header.is_sealed() && seal.first && seal.last && seal.position < 1 << 62)
                        && batch::is_sound(batch::rows(payload, header.span()), header.span())
                }
                Kind::Stub => Spill::decode(payload).is_some(),
                _ => true,
            };
            if !sound() || payload.is_empty() || !well_formed {
                stream.broken.insert(header.draft().0);
                damage.push(Damage { segment, offset });
            } else if header.is_sealed() && seal.position < 1 << 62 {
                stream.sealed.push(Place { position: seal.position, at });
            } else {
                // A whole record is sealed before it is written, so only damage leaves it held.
                if header.draft().0 == 0 {
                    damage.push(Damage { segment, offset });
                }
                stream.held.push((header.draft(), kind == Kind::Piece, at));
            }
        }
        offset += footprint(header.len());
    }
}

impl Inner {
    fn restore(
        &mut self,
        serial: u64,
        Found { info, mut sealed, mut held, broken }: Found,
        rank: RankId,
        now: Stamp,
    ) {
        let log = &mut self.log;
        // An interrupted gathering leaves two copies. The second must not come back at the next start.
        sealed.sort_by_key(|place| place.position);
        sealed.dedup_by(|copy, kept| copy.position == kept.position && spend_copy(log, copy.at));
        // A stub has the number of the last part that it stands for.
        held.sort_by_key(|(part, _, at)| Reverse((*part, log.header(*at).is_stub())));
        held.dedup_by(|((draft, part), _, copy), (kept, _, at)| {
            let covered = *draft == kept.0 && (*part == kept.1 || log.header(*at).is_stub());
            covered && *draft != 0 && spend_copy(log, *copy)
        });
        for at in sealed.iter().map(|place| place.at).chain(held.iter().map(|(.., at)| *at)) {
            log.keep(at);
        }

        let known = info.is_some();
        let mut stream = Stream::new(info.unwrap_or_default());
        let mut strays = Vec::new();
        // The parts so far of a record whose last part has not come.
        let mut open: Vec<Place> = Vec::new();
        for place in sealed {
            let (header, _, rows) = log.entry(place.at);
            let (seal, len) = (header.seal(), log.span(place.at));
            let follows = !header.is_stub()
                && open.last().is_some_and(|it| it.position + log.span(it.at) == place.position);
            if seal.first || !follows {
                strays.extend(open.drain(..).map(|place| place.at));
            }
            if !known || place.position < stream.end || (!seal.first && !follows) {
                strays.push(place.at);
                continue;
            }
            open.push(place);
            if seal.last {
                open.drain(..).for_each(|place| stream.add_place(log, place));
                (stream.end, stream.last_stamp) =
                    (place.position + len, rows.last().map_or(seal.stamp, batch::Row::stamp));
            }
        }

        let unsealed = open.iter().map(|place| (log.header(place.at).draft(), false, place.at));
        held.extend(unsealed.collect::<Vec<_>>());
        held.sort_by_key(|(part, ..)| *part);
        stream.drafts_made = held.last().map_or(0, |((number, _), ..)| *number);
        let trusted = known && stream.info.host.boot == self.host.boot;
        for draft in held.chunk_by(|a, b| a.0.0 == b.0.0) {
            let ((number, _), _, last) = draft[draft.len() - 1];
            // A sealed part here says that more of its record follows.
            let intact = trusted
                && number != 0
                && !broken.contains(&number)
                && !log.header(last).is_sealed()
                && draft.windows(2).all(|pair| pair[1].0.1 - pair[0].0.1 == 1);
            let whole = if intact {
                draft.iter().rposition(|(_, piece, _)| !piece).map_or(0, |last| last + 1)
            } else {
                0
            };
            let parts: Vec<Location> = draft.iter().map(|(.., at)| *at).collect();
            stream.recovered_drafts.extend((whole > 0).then(|| parts[..whole].to_vec()));
            strays.extend(&parts[whole..]);
        }

        stream.rebase =
            Some((stream.info.host.wall_offset.saturating_sub(self.host.wall_offset), now));
        if !strays.is_empty() {
            self.adopt_strays(&stream.info, &strays, rank);
        }
        // It may have nothing yet, and get records from a lane.
        if known {
            self.streams.insert(serial, stream);
        }
    }

    /// Lines up parts that cannot join their file as a stream of no file, which goes to `lost+found`.
    pub(super) fn adopt_strays(
        &mut self,
        of: &StreamInfo,
        strays: &[Location],
        rank: RankId,
    ) -> StreamId {
        let id = StreamId { rank, serial: self.next_serial };
        self.next_serial += 1;
        let mut stream = Stream::new(StreamInfo { id, file: FileId::default(), ..of.clone() });
        stream.condemned = true;
        for at in strays {
            stream.add_place(&self.log, Place { position: stream.end, at: *at });
            stream.end += self.log.span(*at);
        }
        self.streams.insert(id.serial, stream);
        id
    }
}

fn spend_copy(log: &mut Log, at: Location) -> bool {
    log.header_mut(at).spend();
    true
}
