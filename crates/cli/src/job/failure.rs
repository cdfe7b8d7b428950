//! Why ranks have stopped, said once for all of them.

/// Why a rank has stopped.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Failure {
    message: String,
    /// It may only be the echo of another rank's.
    remote: bool,
}

impl From<&anyhow::Error> for Failure {
    fn from(error: &anyhow::Error) -> Self {
        let kind = error.downcast_ref().map(braid::Error::kind);
        let code = error.downcast_ref().and_then(braid_host::Error::code);
        Self {
            message: format!("{error:#}"),
            remote: kind == Some(braid::ErrorKind::Remote)
                || code == Some(braid_host::Code::Remote),
        }
    }
}

/// Says each distinct cause once, with the ranks that met it unless all `ranks` did.
pub(crate) fn summarise(failures: &[(usize, Failure)], ranks: usize) -> String {
    const CAUSES_LISTED: usize = 3;
    let only_remote = failures.iter().all(|(_, failure)| failure.remote);
    let mut causes: Vec<(&str, Vec<usize>)> = Vec::new();
    for (rank, Failure { message, remote }) in failures {
        match causes.iter_mut().find(|(known, _)| known == message) {
            Some((_, sufferers)) => sufferers.push(*rank),
            None if only_remote || !remote => causes.push((message, vec![*rank])),
            None => {}
        }
    }
    let listed = causes.iter().take(CAUSES_LISTED);
    let mut parts: Vec<_> = listed
        .map(|(message, sufferers)| match sufferers[..] {
            _ if sufferers.len() == ranks => (*message).to_owned(),
            [rank] => format!("rank {rank}: {message}"),
            _ => {
                let first = sufferers.iter().min().unwrap_or(&0);
                format!("rank {first} and {} more: {message}", sufferers.len() - 1)
            }
        })
        .collect();
    if causes.len() > CAUSES_LISTED {
        parts.push(format!("and {} more", causes.len() - CAUSES_LISTED));
    }
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_is_said_once_and_its_echoes_not_at_all() {
        let failure = |rank, message: &str, remote| {
            let message = message.into();
            (rank, Failure { message, remote })
        };
        let same = [2, 0, 1].map(|rank| failure(rank, "no device", false));
        assert_eq!(summarise(&same, 3), "no device");
        assert_eq!(summarise(&same, 4), "rank 0 and 2 more: no device");
        let echoed = [
            failure(0, "rank 1 has gone", true),
            failure(1, "no memory", false),
        ];
        assert_eq!(summarise(&echoed, 2), "rank 1: no memory");
        assert_eq!(summarise(&echoed[..1], 2), "rank 0: rank 1 has gone");
    }
}
