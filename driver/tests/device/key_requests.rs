//! Key requests that outlive their key, or stray to another device.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mlx5::op::Operation;
use mlx5::prm::{
    AccessMode, CommandStatus, CqeSyndrome, CreateMkeyIn, Mkc, Mkey, QueryMkeyIn, u24,
};
use mlx5::sim::{CommandFault, Fabric, Function, Profile, Quirk, Record};
use mlx5::{
    Access, Device, Error, IndirectRegion, Inline, Pd, PostError, Qp, QpBuilder, QpState, Request,
    Window, raw,
};

use crate::Loop;
use crate::costs::holdings;

fn index(key: u32) -> u24 {
    Mkey::new().with_key(key).index()
}

fn key_qp(rig: &Loop) -> Qp {
    let builder = QpBuilder::rc(&rig.pd, &rig.cq).send_depth(4).max_key_parts(1);
    let qp = builder.create_send_only().unwrap();
    let itself = qp.endpoint();
    qp.connect(&itself).unwrap()
}

fn outcomes(rig: &mut Loop) -> Vec<Result<(), CqeSyndrome>> {
    rig.run();
    rig.cq.poll().map(|done| done.map(drop).map_err(|error| error.syndrome().unwrap())).collect()
}

fn count_commands(function: &Function) -> impl Fn() -> usize + use<> {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    function.set_trace(move |record| {
        counted.fetch_add(matches!(record, Record::Command { .. }).into(), Relaxed);
    });
    move || count.swap(0, Relaxed)
}

/// A key that any UMR of its domain would change, as the kernel's are. It says whether one has.
fn defenceless_key(pd: &Pd, key: u32, free: bool) -> impl Fn() -> bool + use<> {
    let context = Mkc::new()
        .with_access_mode(AccessMode::KLM)
        .with_translations_octword_size(4)
        .with_umr_en(true)
        .with_free(free)
        .with_mkey_7_0(Mkey::new().with_key(key).tag())
        .with_qpn(u24::new(0xff_ffff))
        .with_pd(u24::new(pd.number()));
    let command = CreateMkeyIn::new().with_memory_key_mkey_entry(context);
    // SAFETY: the key leads nowhere.
    let (heir, made) = unsafe { raw::Object::create(pd.device(), &command, &[]) }.unwrap();
    assert_eq!(made.mkey_index(), index(key));
    let query = QueryMkeyIn::new().with_mkey_index(index(key));
    // SAFETY: a query changes nothing.
    move || *unsafe { raw::query(&heir, &query) }.unwrap().memory_key_mkey_entry() == context
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum When {
    /// Posted and rung, but not yet run.
    Rung,
    /// In a batch that is still open.
    Unrung,
    /// Not before the heir exists.
    Later,
    /// To another device, where the index is another key's.
    Elsewhere,
}

/// `free` is the state of a key that the request would change.
fn try_on_an_heir<O: Operation>(
    rig: &mut Loop,
    when: When,
    request: Request<O, ()>,
    (key, handle): (u32, Box<dyn Any>),
    free: bool,
) {
    let mut other = Loop::on(rig.function.fabric());
    let rig = if when == When::Elsewhere { &mut other } else { rig };
    let (mut qp, request) = (key_qp(rig), request.signalled());
    if when == When::Rung {
        qp.post(request).unwrap();
    }
    let mut batch = qp.batch();
    if when == When::Unrung {
        batch.push(request).unwrap();
    }
    let _alive = (when == When::Elsewhere).then_some(handle);
    // More than there are tags.
    (0..300).for_each(|_| drop(Window::new(&rig.pd).unwrap()));
    let is_unchanged = defenceless_key(&rig.pd, key, free);
    let queued = matches!(when, When::Rung | When::Unrung);
    if !queued {
        batch.push(request).unwrap();
    }
    drop(batch);
    let expected = if queued { CqeSyndrome::WR_FLUSH_ERR } else { CqeSyndrome::MW_BIND_ERR };
    assert_eq!(outcomes(rig), [Err(expected)], "{when:?}");
    assert!(is_unchanged(), "{when:?}");
    assert_eq!(rig.function.take_violations(), []);
}

#[test]
fn no_request_reaches_the_heir_of_its_key() {
    for when in [When::Rung, When::Unrung, When::Later, When::Elsewhere] {
        let rig = &mut Loop::stepped();
        let parts = [rig.memory.local()];
        let mut region = IndirectRegion::with_capacity(&rig.pd, 1).unwrap();
        let map = region.map(&parts, Access::REMOTE).unwrap();
        try_on_an_heir(rig, when, map, (region.local().key(), Box::new(region)), true);

        let mut window = Window::new(&rig.pd).unwrap();
        let bind = window.bind(parts[0], Access::REMOTE).unwrap();
        try_on_an_heir(rig, when, bind, (window.remote().key(), Box::new(window)), true);

        let window = Window::new(&rig.pd).unwrap();
        let close = window.invalidate();
        try_on_an_heir(rig, when, close, (window.remote().key(), Box::new(window)), false);
    }
}

#[test]
fn dropping_a_key_stops_only_the_queues_that_have_yet_to_run_its_request() {
    let mut rig = Loop::stepped();
    let (parts, commands) = ([rig.memory.local()], count_commands(&rig.function));
    let [mut polled, mut unsignalled, mut full, mut waiting] = [(); 4].map(|()| key_qp(&rig));
    let mut region = IndirectRegion::with_capacity(&rig.pd, 1).unwrap();
    let map = region.map(&parts, Access::REMOTE).unwrap();
    // Past the wrap of the ring's 16-bit counter.
    for _ in 0..22_000 / 4 {
        (0..4).for_each(|turn| polled.post(map.signalled_if(turn == 3)).unwrap());
        assert_eq!(outcomes(&mut rig), [Ok(())]);
    }
    for _ in 0..2 {
        unsignalled.post(map).unwrap();
        polled.post(map.signalled()).unwrap();
        assert_eq!(outcomes(&mut rig), [Ok(())]);
    }
    let ping = Request::write((), rig.memory.remote()).signalled();
    (0..4).for_each(|_| full.post(ping).unwrap());
    assert_eq!(full.post(map), Err(PostError::Full));
    waiting.post(map).unwrap();

    commands();
    drop(region);
    assert_eq!(commands(), 4, "two queries, one 2ERR and the key's destruction");
    let states = [polled, unsignalled, full, waiting].map(|qp| qp.query().unwrap().state);
    assert_eq!(states, [QpState::Ready, QpState::Ready, QpState::Ready, QpState::Error]);
}

#[test]
fn a_key_keeps_nothing_of_the_queues_that_used_it() {
    let mut rig = Loop::stepped();
    let (parts, commands) = ([rig.memory.local()], count_commands(&rig.function));
    let mut region = IndirectRegion::with_capacity(&rig.pd, 1).unwrap();
    let before = holdings(&rig.function);
    for _ in 0..100 {
        key_qp(&rig).post(region.map(&parts, Access::REMOTE).unwrap()).unwrap();
        outcomes(&mut rig);
    }
    assert_eq!(holdings(&rig.function), before);
    commands();
    drop(region);
    assert_eq!(commands(), 1);
}

#[test]
fn a_key_outlives_a_queue_that_firmware_will_not_stop() {
    let refusal = CommandFault::refuse(CommandStatus::NO_RESOURCES);
    // The query, the 2ERR, or both.
    for (faults, outlives) in
        [(&[refusal][..], false), (&[refusal.after(1)], true), (&[refusal; 2], true)]
    {
        let mut rig = Loop::stepped();
        let before = holdings(&rig.function);
        let (mut qp, mut window) = (key_qp(&rig), Window::new(&rig.pd).unwrap());
        qp.post(window.bind(rig.memory.local(), Access::REMOTE).unwrap()).unwrap();
        let key = window.remote().key();
        faults.iter().for_each(|&fault| rig.function.add_command_fault(fault));
        drop(window);
        assert_eq!(index(Window::new(&rig.pd).unwrap().remote().key()) != index(key), outlives);
        drop(qp);
        outcomes(&mut rig);
        assert_eq!(holdings(&rig.function), before);
    }
}

fn on_a_card_with(quirk: Quirk) -> Loop {
    let function = Fabric::stepped(1).add(Profile::cx8().with_quirk(quirk));
    Loop::of(&Device::on_sim(&function).unwrap(), function)
}

#[test]
fn keys_of_every_kind_work_on_cards_that_restrict_them() {
    for quirk in [Quirk::NoUmemKeys, Quirk::RelaxedOnly, Quirk::NoUmrAtomic] {
        let mut rig = on_a_card_with(quirk);
        let (pd, mut qp, parts) = (&rig.pd, key_qp(&rig), [rig.memory.local()]);
        let relaxed = rig.memory.share(pd, Access::all()).unwrap();
        let keys = rig.function.objects().into_iter().find(|kind| kind.0 == "memory key");
        assert_eq!(keys.unwrap().1, if quirk == Quirk::RelaxedOnly { 2 } else { 3 });

        let joined = IndirectRegion::new(pd, &parts, Access::REMOTE).unwrap();
        let (mut mapped, mut window) =
            (IndirectRegion::with_capacity(pd, 1).unwrap(), Window::new(pd).unwrap());
        qp.post(mapped.map(&parts, Access::REMOTE_WRITE).unwrap()).unwrap();
        qp.post(window.bind(parts[0], Access::REMOTE_WRITE).unwrap().signalled()).unwrap();
        assert_eq!(outcomes(&mut rig), [Ok(())], "{quirk}");
        for (byte, remote) in
            (1..).zip([relaxed.remote(), joined.remote(), mapped.remote(), window.remote()])
        {
            qp.post(Request::write(Inline(&[byte]), remote).signalled()).unwrap();
            assert_eq!(outcomes(&mut rig), [Ok(())], "{quirk}");
            assert_eq!(rig.memory.to_vec(0, 1).unwrap(), [byte]);
        }
    }
}

#[test]
fn the_atomic_right_is_refused_where_a_request_cannot_grant_it() {
    let rig = on_a_card_with(Quirk::NoUmrAtomic);
    let parts = [rig.memory.local()];
    let (mut mapped, mut window) =
        (IndirectRegion::with_capacity(&rig.pd, 1).unwrap(), Window::new(&rig.pd).unwrap());
    let before = (mapped.remote(), window.remote());
    for refusal in
        [mapped.map(&parts, Access::REMOTE).err(), window.bind(parts[0], Access::REMOTE).err()]
    {
        assert!(matches!(
            refusal,
            Some(Error::Unsupported { capability: "umr_modify_atomic_disabled", .. })
        ));
    }
    assert_eq!((mapped.remote(), window.remote()), before);
}
