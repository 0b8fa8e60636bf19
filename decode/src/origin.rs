//! Which machine and device a message came from, as far as its prefix says.

/// Names from a log.
#[derive(Clone, Debug, Default)]
pub(crate) struct Origin {
    pub(crate) host: Option<String>,
    pub(crate) pid: Option<u32>,
    pub(crate) device: Option<String>,
    /// The address of the other end.
    pub(crate) peer: Option<String>,
}

impl Origin {
    /// Reads the part of a line that leads up to a message.
    pub(crate) fn of(prefix: &str) -> Self {
        let (mut host, mut pid, mut device, mut previous) = (None, None, None, "");
        for word in prefix.split_ascii_whitespace() {
            let is = |word: &str, name| word.eq_ignore_ascii_case(name);
            let (head, tail) = word.split_once(':').unwrap_or((word, ""));
            if is(word, "kernel:") {
                // syslog and the journal.
                host = Some(previous).filter(|name| is_host(name));
            } else if ends_with(previous, "mlx5:") && tail.is_empty() && is_host(head) {
                // libmlx5.
                host = Some(head);
            } else if let Some((name, number)) = process(word) {
                (host, pid) = (Some(name), Some(number));
            } else if head.is_empty()
                && let Some((name, number)) = previous.trim_start_matches('[').split_once(':')
                && let (true, Ok(number)) = (is_host(name), number.parse())
            {
                // UCX pads a short process id with spaces.
                (host, pid) = (Some(name), Some(number));
            } else if is(previous, "infiniband") {
                device = Some(head);
            } else if is(previous, "mlx5_core") || is(previous, "on") && is_port(tail) {
                device = Some(word.trim_end_matches(':'));
            } else if starts_with(tail, "dump_cqe:") || starts_with(tail, "mlx5_poll_one:") {
                device = Some(head);
            }
            previous = word;
        }
        Self { host: host.map(Into::into), pid, device: device.map(Into::into), peer: None }
    }

    /// Whether nothing shows the two to be different processes.
    pub(crate) fn may_be(&self, other: &Self) -> bool {
        self.may_share_host(other)
            && self.pid.zip(other.pid).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// Whether nothing shows the two to be on different machines.
    pub(crate) fn may_share_host(&self, other: &Self) -> bool {
        // One message may give the domain and another not.
        let names = [self, other].map(|origin| origin.host.as_ref()?.split('.').next());
        names[0].zip(names[1]).is_none_or(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs))
    }

    /// Takes from `other` what `self` lacks.
    pub(crate) fn absorb(&mut self, other: Self) {
        self.host = self.host.take().or(other.host);
        self.pid = self.pid.or(other.pid);
        self.device = self.device.take().or(other.device);
        self.peer = self.peer.take().or(other.peer);
    }
}

/// UCX prints `[host:pid:thread]` and NCCL `host:pid:thread`, perhaps glued to a launcher's tag.
pub(crate) fn process(word: &str) -> Option<(&str, u32)> {
    let word = word.trim_end_matches(']');
    let word =
        &word[word.bytes().rposition(|byte| b"[]>`\"".contains(&byte)).map_or(0, |at| at + 1)..];
    let (host, numbers) = word.trim_start_matches(':').split_once(':')?;
    let (pid, thread) = numbers.split_once(':')?;
    // A time of day also has this shape, and in ISO form a letter before it.
    let is_time =
        pid.len() == 2 && host.ends_with(|c: char| c.is_ascii_digit()) && thread.len() == 2;
    let is_numeric = !thread.is_empty() && thread.bytes().all(|b| b.is_ascii_digit() || b == b':');
    // UCX has a name for the thread that takes its events.
    let is_thread = is_numeric || matches!(thread, "a" | "async");
    (is_thread && !is_time && is_host(host)).then_some((host, pid.parse().ok()?))
}

/// The `1` or `1/IB` of UCX's `mlx5_0:1/IB`.
fn is_port(text: &str) -> bool {
    text.split('/').next().is_some_and(|number| number.parse::<u8>().is_ok())
}

pub(crate) fn is_host(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && name.bytes().any(|byte| byte.is_ascii_alphabetic())
}

pub(crate) fn starts_with(text: &str, start: &str) -> bool {
    text.get(..start.len()).is_some_and(|text| text.eq_ignore_ascii_case(start))
}

pub(crate) fn ends_with(text: &str, end: &str) -> bool {
    text.len().checked_sub(end.len()).is_some_and(|at| starts_with(&text[at..], end))
}
