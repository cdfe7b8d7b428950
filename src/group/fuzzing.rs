//! Fuzzes what the members of a group decode.

use braid_fuzz::Target;

use super::Group;
use super::wire::{MAX_NOTICE, News, Notice};
use crate::error::error;
use crate::harness::assert_one_line;
use crate::launch::MAX_RANKS;

pub const NOTICE: Target = Target {
    name: "group notice",
    seeds: || {
        let failure = News::Failure {
            sequence: 4,
            error: error!(Remote, "rank 2 has gone"),
        };
        let (group, sender) = (Group::ALL, 2);
        let encode = |news| {
            Notice::encode(&Notice {
                group,
                sender,
                news,
            })
        };
        [News::Proposal { membership: 6 }, failure]
            .map(encode)
            .into()
    },
    body: |input| {
        let Ok(notice) = Notice::decode(input, MAX_RANKS) else {
            return false;
        };
        if let News::Failure { error, .. } = &notice.news {
            assert_one_line(&error.to_string());
        }
        // A member passes a failure on.
        let wire = notice.encode();
        assert!(wire.len() <= MAX_NOTICE && wire[..24] == input[..24]);
        assert_eq!(Notice::decode(&wire, MAX_RANKS).unwrap().encode(), wire);
        true
    },
};
