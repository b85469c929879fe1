//! How the legs of a relayed call travel. In a crowd they differ in little but their ranks and marks, so
//! each is written as its difference from the one before.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Cut, Leg, Marked, Notice, Request};
use crate::{RankId, StreamId};

#[derive(Serialize, Deserialize)]
enum Written {
    Whole(Box<Request>),
    /// As the last whole one, for the rank's own stream with this serial number and mark.
    Like(u64, u64),
}

/// The request with other streams, if it is of a kind that lists some.
fn with_streams(request: &Request, streams: Vec<Marked>) -> Option<Request> {
    Some(match request {
        Request::Cut(cut) => Request::Cut(Cut { streams, ..*cut }),
        Request::Notice(notice) => Request::Notice(Notice { streams, ..*notice }),
        Request::Extents(file, _) => Request::Extents(*file, streams),
        _ => return None,
    })
}

/// The one stream of `request`, if that is all in which it differs from `model`.
fn difference(model: &Request, request: &Request) -> Option<Marked> {
    let (alike, streams) = match (model, request) {
        (Request::Cut(a), Request::Cut(b)) => {
            let rest = |it: &Cut| (it.file, it.until, it.terms, it.fence);
            (rest(a) == rest(b), &b.streams)
        }
        (Request::Notice(a), Request::Notice(b)) => {
            let rest = |it: &Notice| (it.file, it.epoch, it.owner, it.len, it.shared, it.alone);
            (rest(a) == rest(b), &b.streams)
        }
        (Request::Extents(a, _), Request::Extents(b, streams)) => (a == b, streams),
        _ => return None,
    };
    streams
        .first()
        .copied()
        .filter(|it| alike && streams.len() == 1 && !it.missed && it.voided.is_none())
}

pub fn serialize<S: Serializer>(legs: &[Leg], serializer: S) -> Result<S::Ok, S::Error> {
    let mut model = None;
    serializer.collect_seq(legs.iter().map(|Leg { to, request }| {
        match model.and_then(|model| difference(model, request)) {
            Some(it) if it.stream.rank == *to => (to, Written::Like(it.stream.serial, it.mark)),
            _ => (to, Written::Whole(Box::new(Request::clone(model.insert(request))))),
        }
    }))
}

pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<Leg>, D::Error> {
    let mut legs = Vec::<Leg>::new();
    for (to, written) in Vec::<(RankId, Written)>::deserialize(deserializer)? {
        let request = match written {
            Written::Whole(request) => Some(*request),
            Written::Like(serial, mark) => {
                let own = Marked {
                    stream: StreamId { rank: to, serial },
                    mark,
                    missed: false,
                    voided: None,
                };
                legs.last().and_then(|last| with_streams(&last.request, vec![own]))
            }
        };
        legs.push(Leg {
            to,
            request: request.ok_or_else(|| D::Error::custom("a leg is like none"))?,
        });
    }
    Ok(legs)
}
