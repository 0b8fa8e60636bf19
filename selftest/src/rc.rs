//! The operations of a reliable connection.

use anyhow::{Result, ensure};
use mlx5::prm::CqeSyndrome;
use mlx5::{CompletionKind, Feature, Inline, Masked, QpState, Region, Request};

use crate::rig::{End, Link, Rig, pattern};

/// Around the sizes of a segment, of each MTU, and of many packets.
const SIZES: [u64; 10] = [0, 1, 16, 255, 1024, 1025, 4095, 4096, 4097, 100_003];
/// Odd, so that nothing is aligned.
const OFFSET: u64 = 3;

/// The same bytes as three slices.
fn thirds(memory: &Region, len: u64) -> Result<[mlx5::LocalSlice; 3]> {
    let part = |from: u64, to: u64| memory.slice(OFFSET + from, to - from);
    Ok([part(0, len / 3)?, part(len / 3, len / 2)?, part(len / 2, len)?])
}

/// Checks the bytes, and that those around them are still zero. Then clears them.
fn landed(end: &End, bytes: &[u8]) -> Result<()> {
    let framed = [&[0; OFFSET as usize], bytes, &[0; 64]].concat();
    end.holds(0, &framed)?;
    Ok(end.memory.write(0, &vec![0; framed.len()])?)
}

fn sizes_done(what: &str) -> String {
    format!("{} {what} of 0 to {} bytes, in three slices each", SIZES.len(), SIZES[SIZES.len() - 1])
}

pub(crate) fn rc_send(rig: &Rig) -> Result<String> {
    let Link { mut near, mut far, mut qp, mut receives, peer: _peer } =
        rig.link(|qp| qp.send_slices(3).recv_slices(3))?;
    for (n, len) in (0..).zip(SIZES) {
        let bytes = near.fill(OFFSET, len, n)?;
        receives.post(&thirds(&far.memory, len + 9)?, n)?;
        let slices = thirds(&near.memory, len)?;
        let immediate = (n % 2 == 1).then_some(0xc0de_0000 + n as u32);
        let send = Request::send(&slices).cookie(n).signalled();
        qp.post(immediate.map_or(send, |value| send.immediate(value)))?;
        near.expect(n)?;
        let received = far.expect(n)?;
        let found = (received.kind(), u64::from(received.byte_len()), received.immediate());
        ensure!(
            found == (CompletionKind::Receive, len, immediate),
            "{len} bytes came as {found:?}"
        );
        landed(&far, &bytes)?;
    }
    Ok(sizes_done("sends"))
}

pub(crate) fn rc_write(rig: &Rig) -> Result<String> {
    let Link { mut near, mut far, mut qp, mut receives, peer: _peer } =
        rig.link(|qp| qp.send_slices(3))?;
    for (n, len) in (0..).zip(SIZES) {
        let bytes = near.fill(OFFSET, len, n)?;
        let slices = thirds(&near.memory, len)?;
        let write = Request::write(&slices, far.memory.remote().slice(OFFSET, len)?).cookie(n);
        receives.post((), n)?;
        if n % 2 == 0 {
            qp.post(write.immediate(n as u32).signalled())?;
        } else {
            // An acknowledged write need not be visible yet; one before a receive is.
            qp.post(write.signalled())?;
            qp.post(Request::send(()).immediate(n as u32))?;
        }
        near.expect(n)?;
        let immediate = far.expect(n)?.immediate();
        ensure!(immediate == Some(n as u32), "the immediate is {immediate:?}, and not {n}");
        landed(&far, &bytes)?;
    }
    Ok(sizes_done("writes"))
}

pub(crate) fn rc_read(rig: &Rig) -> Result<String> {
    let mut link = rig.link(|qp| qp.send_slices(3))?;
    for (n, len) in (0..).zip(SIZES) {
        let bytes = link.far.fill(n, len, n)?;
        let (slices, remote) =
            (thirds(&link.near.memory, len)?, link.far.memory.remote().slice(n, len)?);
        link.qp.post(Request::read(&slices, remote).cookie(n).signalled())?;
        link.near.expect(n)?;
        landed(&link.near, &bytes)?;
    }
    Ok(sizes_done("reads"))
}

/// Posts an atomic whose result goes to the start of the near memory, and checks that result.
fn fetches(
    link: &mut Link,
    atomic: Request<mlx5::op::Atomic, mlx5::LocalSlice>,
    old: &[u8],
) -> Result<()> {
    link.qp.post(atomic.signalled())?;
    link.near.expect(0)?;
    link.near.holds(0, old)
}

pub(crate) fn rc_atomic(rig: &Rig) -> Result<String> {
    rig.require(Feature::Atomics)?;
    let mut link = rig.link(|qp| qp)?;
    let (result, word) = (link.near.memory.slice(0, 8)?, link.far.memory.remote().slice(8, 8)?);
    let fetched = match link.near.pd.device().caps().atomics_in_host_order() {
        true => u64::to_ne_bytes,
        false => u64::to_be_bytes,
    };
    let (start, next) = (0x0102_0304_0506_07ff, 0x0102_0304_0506_0801);
    link.far.memory.write(8, &u64::to_ne_bytes(start))?;
    fetches(&mut link, Request::fetch_add(result, word, 2), &fetched(start))?;
    fetches(&mut link, Request::compare_swap(result, word, start, 5), &fetched(next))?;
    fetches(&mut link, Request::compare_swap(result, word, next, 7), &fetched(next))?;
    fetches(&mut link, Request::fetch_add(result, word, 0), &fetched(7))?;
    Ok("fetch-add with a carry; compare-swap that misses, and that hits".into())
}

pub(crate) fn masked_atomic(rig: &Rig) -> Result<String> {
    let mut link = rig.link(|qp| qp.masked_atomics(true))?;
    // Each byte is a field of its own and all are alike, so that byte order cannot matter.
    macro_rules! of_size {
        ($word:ty, $offset:expr) => {{
            const LEN: usize = size_of::<$word>();
            let each = |byte| <$word>::from_ne_bytes([byte; LEN]);
            let masked = |value, mask| Masked { value: each(value), mask: each(mask) };
            let result = link.near.memory.slice(0, LEN as u64)?;
            let word = link.far.memory.remote().slice($offset, LEN as u64)?;
            link.far.memory.write($offset, &[0xf3; LEN])?;
            let add = Request::masked_fetch_add(result, word, each(0x21), each(0x80));
            fetches(&mut link, add, &[0xf3; LEN])?;
            let swap = |compare| {
                Request::masked_compare_swap(
                    result,
                    word,
                    masked(compare, 0x0f),
                    masked(0xaa, 0xf0),
                )
            };
            fetches(&mut link, swap(0x15), &[0x14; LEN])?;
            fetches(&mut link, swap(0x74), &[0x14; LEN])?;
            fetches(&mut link, swap(0x00), &[0xa4; LEN])?;
        }};
    }
    of_size!(u32, 4);
    of_size!(u64, 16);
    link.far.holds(0, &[0, 0, 0, 0, 0xa4, 0xa4, 0xa4, 0xa4, 0, 0, 0, 0])?;
    Ok("add without carries, and compare-swap of some bits, on 32 and 64 bits".into())
}

pub(crate) fn inline(rig: &Rig) -> Result<String> {
    const LONGEST: u64 = 300;
    let Link { mut near, mut far, mut qp, mut receives, peer: _peer } =
        rig.link(|qp| qp.max_inline(LONGEST as usize).send_depth(4))?;
    for len in 0..=LONGEST {
        let (written, sent) = (pattern(len, len), pattern(!len, len));
        receives.post(far.memory.slice(1024, LONGEST)?, len)?;
        qp.post(Request::write(Inline(&written), far.memory.remote().slice(OFFSET, len)?))?;
        qp.post(Request::send(Inline(&sent)).cookie(len).signalled())?;
        near.expect(len)?;
        far.expect(len)?;
        far.holds(1024, &sent)?;
        landed(&far, &written)?;
    }
    Ok(format!("a write and a send of each length up to {LONGEST} bytes"))
}

pub(crate) fn ring_wrap(rig: &Rig) -> Result<String> {
    // Five blocks each, so that WQEs straddle the ring's end, and pass the 16-bit index quickly.
    const LEN: u64 = 260;
    const WRITES: u64 = 13_200;
    const SLOTS: u64 = 600;
    let mut link = rig.link(|qp| qp.max_inline(LEN as usize).send_depth(100).psn(0xff_f000))?;
    let Link { near, far, qp, receives, .. } = &mut link;
    for round in (0..WRITES).step_by(SLOTS as usize) {
        let bytes = pattern(round, SLOTS * LEN);
        for (slot, bytes) in (0..).zip(bytes.chunks(LEN as usize)) {
            let write = Request::write(Inline(bytes), far.memory.remote().slice(slot * LEN, LEN)?);
            near.when_room(|| qp.post(write))?;
        }
        receives.post((), round)?;
        near.when_room(|| qp.post(Request::send(())))?;
        far.expect(round)?;
        far.holds(0, &bytes)?;
    }
    Ok(format!("{WRITES} unsignalled writes, past the 16-bit ring index and the 24-bit PSN"))
}

pub(crate) fn error_completion(rig: &Rig) -> Result<String> {
    let Link { mut near, far, mut qp, peer: _peer, .. } = rig.link(|qp| qp)?;
    let closed = Region::new(&far.pd, 4096, mlx5::Access::REMOTE_READ)?;
    near.fill(0, 64, 1)?;
    qp.post(Request::write(near.memory.slice(0, 64)?, closed.remote()).cookie(1))?;
    qp.post(Request::write(near.memory.slice(0, 64)?, far.memory.remote()).cookie(2))?;

    let (first, second) = (near.failure()?, near.failure()?);
    let refused = first.syndrome() == Some(CqeSyndrome::REMOTE_ACCESS_ERR);
    ensure!(refused && first.cookie() == Some(1), "expected an access error, got: {first}");
    ensure!(second.is_flush() && second.cookie() == Some(2), "expected a flush, got: {second}");
    ensure!(qp.query()?.state == QpState::Error, "the QP is not in the error state");
    crate::rig::same(&closed.to_vec(0, 64)?, &[0; 64])?;
    far.holds(0, &[0; 64])?;
    Ok("a write without the right is refused, and the next is flushed".into())
}
