//! A command's bytes as the types that its handler takes and returns.

use mlx5_prm::{Command, CommandStatus};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::objects::Uid;
use crate::refusal::{Refusal, Result};

const TOO_SHORT: Refusal =
    Refusal::new(CommandStatus::BAD_INPUT_LENGTH, "the input is shorter than the command's layout");
pub(super) const LIST_TOO_SHORT: Refusal =
    Refusal::new(CommandStatus::BAD_INPUT_LENGTH, "the input ends before its list does");

/// A command whose layout is not known yet.
#[derive(Debug)]
pub(crate) struct Request<'a> {
    pub(crate) uid: Uid,
    pub(crate) input: &'a [u8],
    pub(crate) output: &'a mut [u8],
}

/// A command. It dereferences to its input.
#[derive(Debug)]
pub(crate) struct Call<'a, C> {
    pub(crate) uid: Uid,
    input: &'a C,
    /// What follows the input's layout.
    pub(crate) tail: &'a [u8],
    /// What follows the output's layout.
    pub(crate) output_tail: &'a mut [u8],
}

impl Request<'_> {
    /// Runs the handler of a command. An answer is cut to the room that the driver has for it, as
    /// drivers' headers differ on where the longer ones end.
    pub(crate) fn run<C: Command>(
        self,
        handler: impl FnOnce(Call<'_, C>) -> Result<C::Output>,
    ) -> Result {
        let (input, tail) = C::ref_from_prefix(self.input).map_err(|_| TOO_SHORT)?;
        let room = self.output.len().min(size_of::<C::Output>());
        let (head, output_tail) = self.output.split_at_mut(room);
        let answer = handler(Call { uid: self.uid, input, tail, output_tail })?;
        head.copy_from_slice(&answer.as_bytes()[..room]);
        Ok(())
    }
}

impl<C> std::ops::Deref for Call<'_, C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.input
    }
}

/// The first `count` elements of the list that follows a command.
pub(crate) fn list<T: FromBytes + Immutable>(tail: &[u8], count: u64) -> Result<&[T]> {
    let count = usize::try_from(count).map_err(|_| LIST_TOO_SHORT)?;
    Ok(<[T]>::ref_from_prefix_with_elems(tail, count).map_err(|_| LIST_TOO_SHORT)?.0)
}
