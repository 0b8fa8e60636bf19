//! One line of text for a WQE.

use core::fmt::{Display, Formatter, Result};
use core::net::Ipv6Addr;

use super::{Address, Atomic, Data, Operation, ReceiveWqe, SendWqe, Translations, Wrapped};
use crate::{
    CompletionMode, FenceMode, Layout, UmrMkeyMask, WqeCtrlSeg, WqeDataSeg, WqeRaddrSeg,
    WqeUmrRepeatEntSeg,
};

/// Inline data beyond this many bytes is only counted.
const INLINE_SHOWN: usize = 32;

impl Display for WqeCtrlSeg {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(
            f,
            "{} qpn {:#x} index {:#x} ds {}",
            self.opcode(),
            self.qpn(),
            self.wqe_index(),
            self.ds()
        )?;
        if matches!(self.ce(), CompletionMode::ALWAYS | CompletionMode::ALWAYS_WITH_EVENT) {
            f.write_str(" signalled")?;
        }
        if self.se() {
            f.write_str(" solicited")?;
        }
        if self.fm() != FenceMode::NONE {
            write!(f, " fence {}", self.fm())?;
        }
        Ok(())
    }
}

impl Display for WqeRaddrSeg {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "remote {:#x} rkey {:#x}", self.raddr(), self.rkey())
    }
}

impl Display for WqeDataSeg {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{} bytes at {:#x} lkey {:#x}", self.length(), self.addr(), self.lkey())
    }
}

impl Display for WqeUmrRepeatEntSeg {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (len, stride) = (self.byte_count().get(), self.stride().get());
        write!(f, "{len} bytes of every {stride} from {:#x} lkey {:#x}", self.va(), self.memkey())
    }
}

impl Display for Wrapped<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{} bytes inline{}", self.len(), if self.is_empty() { "" } else { " " })?;
        self.bytes().take(INLINE_SHOWN).try_for_each(|byte| write!(f, "{byte:02x}"))?;
        f.write_str(if self.len() > INLINE_SHOWN { "..." } else { "" })
    }
}

impl Display for Data<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Inline(bytes) => bytes.fmt(f),
            Self::Pointer(segment) => segment.fmt(f),
        }
    }
}

impl Display for Address<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Short(av) => {
                write!(f, "to {:#x} key {:#x} lid {:#x}", av.dqp_dct(), av.dc_key(), av.rlid())
            }
            Self::Long(av) => {
                write!(f, "to {:#x} key {:#x}", av.dqp_dct(), av.dc_key())?;
                // Only RoCE has a MAC, and there the LID's bits are the UDP source port.
                match av.rmac() {
                    [0, 0, 0, 0, 0, 0] => write!(f, " lid {:#x}", av.rlid())?,
                    [first, rest @ ..] => {
                        write!(f, " mac {first:02x}")?;
                        rest.iter().try_for_each(|byte| write!(f, ":{byte:02x}"))?;
                    }
                }
                match Ipv6Addr::from(av.rgid()) {
                    Ipv6Addr::UNSPECIFIED => Ok(()),
                    gid => write!(f, " gid {gid}"),
                }
            }
            Self::Xrc(segment) => write!(f, "to srq {:#x}", segment.xrc_srqn()),
            Self::Ethernet { headers, .. } => write!(f, "headers {headers}"),
        }
    }
}

impl Display for Atomic {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::CompareSwap { compare, swap } => write!(f, "compare {compare:#x} swap {swap:#x}"),
            Self::FetchAdd { add } => write!(f, "add {add:#x}"),
            Self::MaskedCompareSwap { bytes, compare, compare_mask, swap, swap_mask } => {
                write!(
                    f,
                    "{bytes}-byte compare {compare:#x}/{compare_mask:#x} swap {swap:#x}/{swap_mask:#x}"
                )
            }
            Self::MaskedFetchAdd { bytes, add, boundary } => {
                write!(f, "{bytes}-byte add {add:#x} boundary {boundary:#x}")
            }
        }
    }
}

impl Display for SendWqe<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        self.control().fmt(f)?;
        if let Some(address) = self.address() {
            write!(f, ", {address}")?;
        }
        match self.operation() {
            Operation::Nop | Operation::Send { immediate: None } => {}
            Operation::Send { immediate: Some(value) } => write!(f, ", immediate {value:#x}")?,
            Operation::SendInvalidate { rkey } => write!(f, ", invalidate {rkey:#x}")?,
            Operation::Write { remote, immediate: Some(value) } => {
                write!(f, ", {remote}, immediate {value:#x}")?
            }
            Operation::Write { remote, .. } | Operation::Read { remote } => {
                write!(f, ", {remote}")?
            }
            Operation::Atomic { remote, atomic } => write!(f, ", {remote}, {atomic}")?,
            Operation::Copy { source, destination, .. } => {
                write!(f, ", copy {source} to {destination}")?
            }
            Operation::Umr { mkey, control, context, translations } => {
                write!(f, ", mkey {mkey:#x}, sets")?;
                let mask = control.mkey_mask().to_array();
                for field in UmrMkeyMask::INFO.fields() {
                    if !field.is_alias() && field.read(&mask) == Some(1) {
                        write!(f, " {}", field.name())?;
                    }
                }
                write!(f, " from {context:?}")?;
                match translations {
                    Translations::None => {}
                    Translations::Inline(bytes) => match translations.strided() {
                        Some((header, mut entries)) => {
                            write!(f, ", {} rounds", header.repeat_count())?;
                            entries.try_for_each(|entry| write!(f, ", {entry}"))?;
                        }
                        None => write!(f, ", translations {bytes}")?,
                    },
                    Translations::Pointer(segment) => {
                        write!(
                            f,
                            ", translations at {:#x} lkey {:#x}",
                            segment.addr(),
                            segment.lkey()
                        )?;
                    }
                }
            }
        }
        self.data().try_for_each(|piece| write!(f, ", {piece}"))
    }
}

impl Display for ReceiveWqe<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str("RECEIVE")?;
        if let Some(next) = self.next_index() {
            write!(f, " next {next:#x}")?;
        }
        self.buffers().iter().try_for_each(|buffer| write!(f, ", {buffer}"))
    }
}
