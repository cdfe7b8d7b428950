//! Which receive takes which message.

use super::PeerContext;

/// What travels with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub(super) tag: Option<u64>,
    pub(super) data: Option<u64>,
}

impl Envelope {
    /// For a message that only a plain receive takes.
    pub const PLAIN: Self = Self {
        tag: None,
        data: None,
    };

    /// For a message that only a tagged receive takes.
    pub const fn tagged(tag: u64) -> Self {
        Self {
            tag: Some(tag),
            data: None,
        }
    }

    /// Adds 64 bits for the receiver's completion.
    #[must_use]
    pub const fn with_data(mut self, data: u64) -> Self {
        self.data = Some(data);
        self
    }
}

/// Which messages a receive takes. A message goes to the oldest receive that takes it, and a
/// receive gets the oldest such message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    tag: Option<u64>,
    ignored: u64,
    pub(super) source: Option<PeerContext>,
}

impl Filter {
    /// Takes a plain message from any source.
    pub const PLAIN: Self = Self {
        tag: None,
        ignored: 0,
        source: None,
    };

    /// Takes a message with this tag from any source.
    pub const fn tagged(tag: u64) -> Self {
        Self {
            tag: Some(tag),
            ..Self::PLAIN
        }
    }

    /// Does not compare the bits of the tag that are set in `mask`.
    #[must_use]
    pub const fn ignoring(mut self, mask: u64) -> Self {
        self.ignored = mask;
        self
    }

    /// Takes only what `source` sends. The receive fails if `source` closes or dies, unless a
    /// message that it had sent fits.
    #[must_use]
    pub const fn sent_by(mut self, source: PeerContext) -> Self {
        self.source = Some(source);
        self
    }

    pub(super) fn takes(&self, source: PeerContext, envelope: Envelope) -> bool {
        let compared = |tag: Option<u64>| tag.map(|tag| tag & !self.ignored);
        compared(self.tag) == compared(envelope.tag)
            && self.source.is_none_or(|wanted| wanted == source)
    }
}
