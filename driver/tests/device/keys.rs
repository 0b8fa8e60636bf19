//! Indirect keys and windows, at their edges.

use mlx5::prm::CqeSyndrome;
use mlx5::sim::Function;
use mlx5::{
    Access, Cq, IndirectRegion, Inline, LocalSlice, MAX_MESSAGE, Pd, PostError, Qp, QpBuilder,
    Region, RemoteSlice, Request, Transfer, Window,
};

use crate::memory::external;
use crate::{Loop, assert_refused};

const DENIED: CqeSyndrome = CqeSyndrome::REMOTE_ACCESS_ERR;
const MOST_PARTS: usize = 9;

/// The keys' owner and its peer, on one device.
struct Pair {
    qp: Qp,
    peer: Qp,
    cq: Cq,
    pd: Pd,
    function: Function,
}

impl Pair {
    fn new() -> Self {
        let Loop { pd, cq, function, .. } = Loop::stepped();
        let [qp, peer] = Self::connect(&pd, &cq);
        Self { qp, peer, cq, pd, function }
    }

    fn connect(pd: &Pd, cq: &Cq) -> [Qp; 2] {
        let builder = QpBuilder::rc(pd, cq).send_depth(16).max_key_parts(MOST_PARTS);
        let [a, b] = [(); 2].map(|()| builder.create_send_only().unwrap());
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        [a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap()]
    }

    /// Of the one signalled request.
    fn outcome(&mut self) -> Result<(), CqeSyndrome> {
        self.function.fabric().run_until_idle();
        let [completion] = Vec::from_iter(self.cq.poll()).try_into().unwrap();
        completion.map(drop).map_err(|error| error.syndrome().unwrap())
    }

    /// Writes without regard for the length that `remote` claims, as a faulty peer might.
    fn poke(&mut self, remote: RemoteSlice, at: i64, bytes: &[u8]) -> Result<(), CqeSyndrome> {
        let address = remote.address().wrapping_add_signed(at);
        let remote = RemoteSlice::new(address, bytes.len() as u64, remote.key());
        self.function.fabric().run_until_idle();
        self.peer.post(Request::write(Inline(bytes), remote).signalled()).unwrap();
        self.outcome()
    }

    /// Replaces the QPs, which an error leaves unusable.
    fn renew(&mut self) {
        [self.qp, self.peer] = Self::connect(&self.pd, &self.cq);
    }

    fn bind(&mut self, window: &mut Window, memory: LocalSlice) -> Result<(), CqeSyndrome> {
        self.qp.post(window.bind(memory, Access::REMOTE_WRITE).unwrap().signalled()).unwrap();
        self.outcome()
    }

    fn private(&self) -> Region {
        Region::new(&self.pd, 64, Access::LOCAL_WRITE).unwrap()
    }
}

/// The first `count` odd bytes, from the last to the first.
fn odd_bytes(region: &Region, count: usize) -> Vec<LocalSlice> {
    (0..count as u64).rev().map(|index| region.slice(2 * index + 1, 1).unwrap()).collect()
}

#[test]
fn any_number_of_parts_is_joined_in_order_by_command_or_request() {
    let mut rig = Pair::new();
    let mut mapped = IndirectRegion::with_capacity(&rig.pd, MOST_PARTS).unwrap();
    // Downwards, so that entries of a longer mapping are left behind.
    for count in (1..=MOST_PARTS).rev() {
        let regions = [rig.private(), rig.private()];
        let [first, second] = regions.each_ref().map(|region| odd_bytes(region, count));
        let joined = IndirectRegion::new(&rig.pd, &first, Access::REMOTE_WRITE).unwrap();
        rig.qp.post(mapped.map(&second, Access::REMOTE_WRITE).unwrap()).unwrap();

        let bytes = Vec::from_iter(1..=count as u8);
        let expected = Vec::from_iter(bytes.iter().rev().flat_map(|&byte| [0, byte]));
        for (key, region) in [&joined, &mapped].into_iter().zip(&regions) {
            assert_eq!(key.remote().len(), count as u64);
            assert_eq!(rig.poke(key.remote(), 0, &bytes), Ok(()));
            assert_eq!(region.to_vec(0, 2 * count).unwrap(), expected);
        }
    }
    assert_eq!(rig.function.take_violations(), []);
}

#[test]
fn an_indirect_key_ends_where_its_parts_do() {
    let mut rig = Pair::new();
    let region = rig.private();
    let parts = [(8, 4), (30, 0), (20, 4)].map(|(at, len)| region.slice(at, len).unwrap());
    let joined = IndirectRegion::new(&rig.pd, &parts, Access::REMOTE_WRITE).unwrap();
    for (at, bytes) in [(-1, &[9][..]), (8, &[9]), (7, &[9, 9])] {
        assert_eq!(rig.poke(joined.remote(), at, bytes), Err(DENIED), "at {at}");
        rig.renew();
    }
    assert_eq!(region.to_vec(0, 64).unwrap(), [0; 64]);
    assert_eq!(rig.poke(joined.remote(), 3, &[1, 2]), Ok(()));
    assert_eq!([11, 20].map(|at| region.to_vec(at, 1).unwrap()), [[1], [2]]);
}

#[test]
fn an_indirect_key_gives_no_more_than_it_and_its_parts_allow() {
    let mut rig = Pair::new();
    let (writable, read_only) = (rig.private(), Region::new(&rig.pd, 8, Access::empty()).unwrap());
    let (gone, foreign) = (rig.private().local(), Pd::new(rig.pd.device()).unwrap());
    // It takes over the number of the key that has gone.
    let heir = rig.private();
    assert_eq!(heir.local().key() >> 8, gone.key() >> 8);
    let foreign = Region::new(&foreign, 8, Access::REMOTE).unwrap();
    for (part, access) in [
        (writable.local(), Access::REMOTE_READ),
        (read_only.local(), Access::REMOTE_WRITE),
        (gone, Access::REMOTE_WRITE),
        (foreign.local(), Access::REMOTE_WRITE),
    ] {
        let joined = IndirectRegion::new(&rig.pd, &[part], access).unwrap();
        assert_eq!(rig.poke(joined.remote(), 0, &[9]), Err(DENIED));
        rig.renew();
    }
    for region in [writable, read_only, heir, foreign] {
        assert_eq!(region.to_vec(0, 1).unwrap(), [0]);
    }
}

#[test]
fn a_new_mapping_ends_the_old_one() {
    let mut rig = Pair::new();
    let (region, mut key) = (rig.private(), IndirectRegion::with_capacity(&rig.pd, 1).unwrap());
    assert_eq!(rig.poke(key.remote(), 0, &[9]), Err(DENIED), "it is not yet mapped");
    rig.renew();
    let [old, new] = [(); 2].map(|()| {
        rig.qp.post(key.map(&[region.local()], Access::REMOTE_WRITE).unwrap()).unwrap();
        key.remote()
    });
    assert_eq!((rig.poke(new, 0, &[1]), rig.poke(old, 0, &[9])), (Ok(()), Err(DENIED)));
    assert_eq!(region.to_vec(0, 1).unwrap(), [1]);
}

#[test]
fn a_part_may_be_huge_or_indirect_itself() {
    let mut rig = Pair::new();
    let (huge, map) = external(&rig.pd, 0, 5 << 30);
    let inner = IndirectRegion::new(&rig.pd, &[huge.local()], Access::LOCAL_WRITE).unwrap();
    let outer = IndirectRegion::new(&rig.pd, &[inner.local()], Access::REMOTE_WRITE).unwrap();
    // Across the ends of the first two entries, and at the very end.
    for at in [(2 << 30) - 2, (4 << 30) - 2, (5 << 30) - 4] {
        assert_eq!(rig.poke(outer.remote(), at, b"edge"), Ok(()));
        // SAFETY: within the mapping, and the device is idle.
        assert_eq!(&unsafe { map.as_ptr().add(at as usize).cast::<[u8; 4]>().read() }, b"edge");
    }
    let mut mapped = IndirectRegion::with_capacity(&rig.pd, 1).unwrap();
    assert_refused(mapped.map(&[huge.local()], Access::empty()), "1 byte to 2 GiB");
}

#[test]
fn impossible_keys_are_refused_and_change_nothing() {
    let mut rig = Pair::new();
    let (pd, region) = (&rig.pd, rig.private());
    let (part, empty) = (region.local(), region.slice(0, 0).unwrap());
    assert_refused(IndirectRegion::new(pd, &[], Access::empty()), "and not 0");
    assert_refused(IndirectRegion::new(pd, &[empty], Access::empty()), "and not 0");
    assert_refused(IndirectRegion::new(pd, &[part], Access::RELAXED_ORDERING), "ordering");
    assert_refused(IndirectRegion::with_capacity(pd, usize::MAX), "log_max_klm_list_size");
    let mut fixed = IndirectRegion::new(pd, &[part], Access::empty()).unwrap();
    assert_refused(fixed.map(&[part], Access::empty()), "capacity 0");

    let mut mapped = IndirectRegion::with_capacity(pd, 40).unwrap();
    let before = mapped.local();
    assert_refused(mapped.map(&[part; 41], Access::empty()), "capacity 40");
    assert_refused(mapped.map(&[part, empty], Access::empty()), "1 byte to 2 GiB");
    assert_eq!(mapped.local(), before);
    assert_refused(Window::new(pd).unwrap().bind(empty, Access::REMOTE), "1 byte to 2 GiB");
    let parts = [part; 40];
    assert_eq!(rig.qp.post(mapped.map(&parts, Access::empty()).unwrap()), Err(PostError::TooLarge));
}

#[test]
fn a_window_opens_only_its_bytes_and_only_to_its_connection() {
    let mut rig = Pair::new();
    let region = rig.private();
    for (at, reconnect) in [(-1, false), (8, false), (0, true)] {
        let mut window = Window::new(&rig.pd).unwrap();
        assert_eq!(rig.bind(&mut window, region.slice(16, 8).unwrap()), Ok(()));
        assert_eq!(rig.poke(window.remote(), 0, &[1; 8]), Ok(()));
        if reconnect {
            rig.renew();
        }
        assert_eq!(rig.poke(window.remote(), at, &[9]), Err(DENIED));
        rig.renew();
    }
    assert_eq!(region.to_vec(15, 10).unwrap(), [0, 1, 1, 1, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn each_binding_has_a_key_of_its_own_past_the_wrap_of_the_tag() {
    let mut rig = Pair::new();
    let (region, mut window) = (rig.private(), Window::new(&rig.pd).unwrap());
    let mut previous = window.remote();
    for round in 0..300 {
        previous = window.remote();
        rig.qp.post(window.invalidate()).unwrap();
        assert_eq!(rig.bind(&mut window, region.local()), Ok(()));
        assert_eq!(rig.poke(window.remote(), 0, &[round as u8]), Ok(()));
        assert_eq!(region.to_vec(0, 1).unwrap(), [round as u8]);
    }
    assert_eq!(rig.poke(previous, 0, &[0]), Err(DENIED));
}

#[test]
fn an_open_window_cannot_be_bound_and_outlives_no_memory() {
    let mut rig = Pair::new();
    let (region, mut window) = (rig.private(), Window::new(&rig.pd).unwrap());
    assert_eq!(rig.bind(&mut window, region.local()), Ok(()));
    assert_eq!(rig.bind(&mut window, region.local()), Err(CqeSyndrome::MW_BIND_ERR));

    rig.renew();
    let mut window = Window::new(&rig.pd).unwrap();
    assert_eq!(rig.bind(&mut window, region.local()), Ok(()));
    drop(region);
    let heir = rig.private();
    assert_eq!(rig.poke(window.remote(), 0, &[9]), Err(DENIED));
    assert_eq!(heir.to_vec(0, 1).unwrap(), [0]);
}

/// Both sides repeat one small region, so that the transfer takes little memory.
#[test]
fn a_transfer_longer_than_a_message_is_split() {
    const TILE: u64 = 4 << 20;
    let Pair { mut qp, peer: _peer, mut cq, pd, function } = Pair::new();
    let [(from, source), (to, target)] = [(); 2].map(|()| {
        let tile = Region::new(&pd, TILE as usize, Access::LOCAL_WRITE).unwrap();
        let seam = Region::new(&pd, 8, Access::LOCAL_WRITE).unwrap();
        // The seam lies across the end of the first message.
        let mut parts = vec![tile.local(); (MAX_MESSAGE / TILE) as usize];
        parts[0] = tile.slice(4, TILE - 4).unwrap();
        parts.push(seam.local());
        ([tile, seam], IndirectRegion::new(&pd, &parts, Access::REMOTE_WRITE).unwrap())
    });
    from.iter().for_each(|region| region.write(0, b"the seam").unwrap());

    let whole = Transfer { local: source.local(), remote: target.remote() };
    assert_eq!(qp.put([whole], 1), Err(PostError::TooLong));
    assert!(whole.split().map(|piece| piece.local.len()).eq([MAX_MESSAGE, 4]));
    qp.put(whole.split(), 2).unwrap();
    function.fabric().run_until_idle();
    assert!(cq.poll().map(|completion| completion.unwrap().cookie()).eq([2]));
    assert_eq!(to.map(|region| region.to_vec(0, 8).unwrap()), [b"the seam"; 2]);
}
