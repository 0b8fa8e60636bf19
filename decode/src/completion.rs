//! Completions, from a CQE's bytes or from the few values that a message gives.

use std::fmt::{self, Display, Formatter};

use mlx5_prm::cqe::Cqe;
use mlx5_prm::explain::CompletionFailure;
use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode, CqeSyndrome, Enum, ErrCqe, WqeOpcode};

use crate::fields::{Fields, Notes, known};
use crate::rows::ROW_BYTES;
use crate::status;

pub(crate) type CqeBytes = [u8; Cqe64::BYTES];

#[derive(Clone, Debug, Default)]
pub(crate) struct Completion {
    pub(crate) opcode: Option<CqeOpcode>,
    pub(crate) failure: Option<CompletionFailure>,
    pub(crate) wqe_opcode: Option<WqeOpcode>,
    pub(crate) qpn: Option<u64>,
    pub(crate) wqe_counter: Option<u64>,
    /// The `ibv_wc_status` that a program printed.
    pub(crate) wc_status: Option<u64>,
    /// Values that only some sources give.
    pub(crate) more: Fields,
    /// The library's description of a CQE that is no error.
    summary: Option<String>,
}

impl Completion {
    /// Reads an entry of 64 or 128 bytes, of which `cqe` is the end.
    pub(crate) fn parse(entry: &[u8], cqe: CqeBytes, notes: &mut Notes) -> Self {
        let plain = Cqe64::from_array(cqe);
        let mut this = Self {
            opcode: Some(plain.opcode()),
            wqe_opcode: Some(plain.wqe_opcode()),
            qpn: Some(plain.qpn().value().into()),
            wqe_counter: Some(plain.wqe_counter().into()),
            ..Self::default()
        };
        match Cqe::parse(entry) {
            Ok(Cqe::Failure(cqe)) => {
                this.failure = Some(CompletionFailure::new(cqe));
                this.more.push(("hw_synd_type", cqe.hw_synd_type().value().into()));
            }
            Ok(parsed @ Cqe::Success { cqe, .. }) => {
                this.more.push(("byte_cnt", cqe.byte_cnt().get().into()));
                this.more.push(("imm_inval_pkey", cqe.imm_inval_pkey().into()));
                this.summary = Some(parsed.to_string());
            }
            Ok(parsed @ Cqe::Invalid) => {
                notes.push("the device has not written this entry".into());
                return Self {
                    opcode: this.opcode,
                    summary: Some(parsed.to_string()),
                    ..Self::default()
                };
            }
            Ok(parsed) => return Self { summary: Some(parsed.to_string()), ..Self::default() },
            Err(error) => notes.push(error.to_string().into()),
        }
        this
    }

    /// An error with these codes, unless they are too large to be a CQE's.
    pub(crate) fn failed(syndrome: u64, vendor: Option<u64>) -> Option<Self> {
        let syndrome = CqeSyndrome::from_raw(syndrome.try_into().ok()?);
        Some(Self { failure: Some(failure(syndrome, vendor)), ..Self::default() })
    }

    /// An error as verbs reports it.
    pub(crate) fn from_verbs(status: u64, vendor: Option<u64>) -> Self {
        let failure = status::find(status).and_then(|status| status.syndrome);
        let failure = failure.map(|syndrome| self::failure(syndrome, vendor));
        let more = known([("vendor_err_synd", vendor.filter(|_| failure.is_none()))]);
        Self { failure, wc_status: Some(status), more, ..Self::default() }
    }

    pub(crate) fn set_hardware_syndrome(&mut self, kind: u64, code: u64) {
        if self.set_hardware_code(code) {
            self.more.push(("hw_synd_type", kind));
        }
    }

    /// False if this is no error, or the code is too large to be a CQE's.
    pub(crate) fn set_hardware_code(&mut self, code: u64) -> bool {
        let (Some(failure), Ok(code)) = (&mut self.failure, code.try_into()) else { return false };
        *failure = failure.with_hardware_syndrome(code);
        true
    }

    pub(crate) fn is_flush(&self) -> bool {
        self.failure.is_some_and(|failure| failure.syndrome == CqeSyndrome::WR_FLUSH_ERR)
    }

    /// Whether both are errors, and agree in the codes that both give.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.failure.zip(other.failure).is_some_and(|(ours, theirs)| {
            ours.syndrome == theirs.syndrome
                && ours.vendor_syndrome.zip(theirs.vendor_syndrome).is_none_or(|(a, b)| a == b)
        })
    }

    pub(crate) fn fields(&self) -> Fields {
        let failure = self.failure;
        let mut fields = known([
            ("opcode", self.opcode.map(Enum::to_u64)),
            ("syndrome", failure.map(|failure| failure.syndrome.to_u64())),
            ("vendor_err_synd", failure.and_then(|failure| failure.vendor_syndrome).map(u64::from)),
            ("hw_err_synd", failure.and_then(|failure| failure.hardware_syndrome).map(u64::from)),
            ("wqe_opcode", self.wqe_opcode.map(Enum::to_u64)),
            ("qpn", self.qpn),
            ("wqe_counter", self.wqe_counter),
            ("wc_status", self.wc_status),
        ]);
        fields.extend(&self.more);
        fields
    }
}

fn failure(syndrome: CqeSyndrome, vendor: Option<u64>) -> CompletionFailure {
    let failure = CompletionFailure::from_syndrome(syndrome);
    vendor
        .and_then(|code| code.try_into().ok())
        .map_or(failure, |code| failure.with_vendor_syndrome(code))
}

/// A CQE that ends in `row`, which holds all of an error's codes.
pub(crate) fn ending_in(row: &[u8; ROW_BYTES]) -> CqeBytes {
    let mut cqe = [0; Cqe64::BYTES];
    cqe[Cqe64::BYTES - ROW_BYTES..].copy_from_slice(row);
    cqe
}

/// Whether `row` could be the last of an error CQE.
pub(crate) fn ends_error(row: &[u8; ROW_BYTES]) -> bool {
    let cqe = ErrCqe::from_array(ending_in(row));
    matches!(cqe.opcode(), CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR)
        && cqe.format() != CqeFormat::COMPRESSED
        && cqe.syndrome().variant().is_some()
}

/// Whether bytes with no header look like the CQE of a successful send.
pub(crate) fn is_send_completion(bytes: CqeBytes) -> bool {
    let cqe = Cqe64::from_array(bytes);
    (cqe.opcode(), cqe.format()) == (CqeOpcode::REQ, CqeFormat::PLAIN)
        && cqe.scatter_32() == [0; 32]
        && cqe.qpn().value() != 0
        && cqe.wqe_opcode() != WqeOpcode::NOP
        && cqe.wqe_opcode().variant().is_some()
}

impl Display for Completion {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(summary) = &self.summary {
            return write!(f, "CQE {summary}");
        }
        let is_receive = self.opcode == Some(CqeOpcode::RESP_ERR);
        match (self.opcode, self.wqe_opcode) {
            _ if is_receive => f.write_str("receive")?,
            (Some(opcode), _) if self.failure.is_none() => write!(f, "CQE {opcode}")?,
            (_, Some(operation)) => operation.fmt(f)?,
            (Some(CqeOpcode::REQ_ERR), None) => f.write_str("send WQE")?,
            (_, None) => f.write_str("WQE")?,
        }
        if let Some(counter) = self.wqe_counter {
            write!(f, " at index {counter:#x}")?;
        }
        if let Some(qpn) = self.qpn {
            write!(f, " of QP {qpn:#x}")?;
        }
        let Some(failure) = self.failure else {
            return self.wc_status.map_or(Ok(()), |status| {
                write!(f, " failed with verbs status {status}")?;
                status::find(status).map_or(Ok(()), |known| {
                    write!(f, " ({})", known.constant.replace(' ', "_").to_ascii_uppercase())
                })?;
                f.write_str(", which no known syndrome gives")
            });
        };
        write!(f, " failed with {} (syndrome {:#x}", failure.syndrome, failure.syndrome.raw())?;
        if let Some(code) = failure.vendor_syndrome {
            write!(f, ", vendor {code:#x}")?;
        }
        if let Some(code) = failure.hardware_syndrome {
            write!(f, ", hardware {code:#x}")?;
        }
        f.write_str(")")
    }
}
