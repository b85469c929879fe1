use crate::{MAX_MESSAGE, MAX_RAILS, PeerId};

/// Why the fabric did not open, or a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rail matches nothing on this node.
    #[error(
        "rail {rail:?} is not an interface, subnet, address or domain of this node; set fabric.rails to some of: {known}"
    )]
    UnknownRail { rail: String, known: String },
    /// More rails were named than an address holds.
    #[error("{0} rails are too many; name at most {MAX_RAILS} in fabric.rails")]
    TooManyRails(usize),
    /// Discovery found nothing.
    #[error("this node has no usable network interface; bring one up, if only loopback")]
    NoRails,
    /// libfabric has no such provider, or it cannot serve the rail.
    #[error(
        "libfabric provider {provider:?} cannot send reliable datagrams on {rail}; set fabric.provider to one of: {known}"
    )]
    UnusableProvider { provider: String, rail: String, known: String },
    /// The provider would open, and then connect to nobody. The sizes are in KiB, as `ulimit` has them.
    #[error(
        "provider {provider:?} needs {needed} KiB of locked memory, and `ulimit -l` allows {allowed}; raise that limit, or set fabric.provider to tcp"
    )]
    LockedMemory { provider: String, needed: usize, allowed: u64 },
    /// Another endpoint listens on the port.
    #[error("the port is in use")]
    PortInUse,
    /// Every port of the range is taken.
    #[error("ports {first} to {last} are all in use on {rail}; widen fabric.ports")]
    NoFreePort { first: u16, last: u16, rail: String },
    /// A call into libfabric or the system failed.
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: String },
    /// The peer speaks through another provider.
    #[error(
        "peer {peer} uses provider {theirs:?} and this rank uses {ours:?}; give every rank the same fabric.provider"
    )]
    OtherProvider { peer: PeerId, theirs: String, ours: String },
    /// None of the peer's rails can be paired with one of ours.
    #[error(
        "no rail reaches peer {peer} at {address}; name a network that both hosts share in fabric.rails"
    )]
    NoCommonRail { peer: PeerId, address: String },
    /// The peer is not in the address vector, or was removed from it.
    #[error("peer {0} is not in the address vector")]
    UnknownPeer(PeerId),
    /// The encoded message is above [`MAX_MESSAGE`].
    #[error("a message of {0} bytes is above the limit of {MAX_MESSAGE}")]
    TooLarge(usize),
    /// Too much is waiting for acknowledgement.
    #[error("too many messages are waiting for peer {0}; try again when it has caught up")]
    Backlog(PeerId),
    /// No acknowledgement came. The message may have arrived all the same.
    #[error("peer {0} did not acknowledge a message in time")]
    Expired(PeerId),
    /// The message could not be serialised.
    #[error("cannot encode a message: {0}")]
    Encode(String),
    /// An authentic message was not of the type asked for. It has been consumed.
    #[error("cannot decode a message from peer {peer}: {cause}")]
    Decode { peer: PeerId, cause: String },
    /// [`Request::wait`](crate::Request::wait) ran out of time. The request goes on.
    #[error("the request is not complete yet")]
    TimedOut,
    /// The request was cancelled.
    #[error("the request was cancelled")]
    Cancelled,
    /// The request has already given its result.
    #[error("the request has already given its result")]
    Finished,
    /// The fabric was dropped.
    #[error("the fabric is closed")]
    Closed,
}

impl Error {
    pub(crate) fn system(action: impl Into<String>, cause: impl ToString) -> Self {
        Self::System { action: action.into(), cause: cause.to_string() }
    }
}
