//! Doorbells and doorbell records.
#![allow(unsafe_code)]

use mlx5_prm::*;
use mlx5_sim::{LinkFault, Profile};

use super::*;
use crate::end::RC;
use crate::host::PAGE;
use crate::scene::{ENTRIES, Scene};

const REGISTER: usize = UarPage::BLUE_FLAME.byte_offset();

fn nop() -> Wqe {
    Wqe::new(WqeOpcode::NOP)
}

/// A WQE that lacks only its doorbell.
fn recorded(end: &mut End) -> WqeCtrlSeg {
    let control = end.place(nop());
    end.set_send_record(end.producer);
    control
}

#[test]
fn nothing_runs_without_a_doorbell_which_may_come_in_halves() {
    let (_, mut a, _b) = RC.pair();
    let doorbell = recorded(&mut a).doorbell();
    a.write_uar(REGISTER, &doorbell[..4]);
    assert_eq!(eventually(&mut a), []);
    a.write_uar(REGISTER + 4, &doorbell[4..]);
    assert_eq!(a.outcomes(), [(0, OK)]);
    blameless(&a);
}

#[test]
fn a_doorbell_before_its_record_is_a_violation() {
    let (_, mut a, _b) = RC.pair();
    let control = a.place(nop());
    a.ring(control);
    assert_eq!(a.outcomes(), []);
    violated(&a, "the doorbell record does not count its WQE");
}

#[test]
fn a_doorbell_must_be_the_start_of_its_wqe() {
    let (_, mut a, _b) = RC.pair();
    let control = recorded(&mut a);
    a.ring(control.with_opcode(WqeOpcode::SEND));
    violated(&a, "not the start of the WQE");
}

#[test]
fn a_doorbell_must_be_on_its_queues_page_and_in_a_register() {
    let (_, mut a, _b) = RC.pair();
    let control = recorded(&mut a);
    let other = u64::from(a.run(&AllocUarIn::new()).unwrap().uar());
    a.bar_write(other * PAGE + REGISTER as u64, &control.doorbell());
    violated(&a, "is not on UAR");
    a.bar_write((other + 1) * PAGE + REGISTER as u64, &control.doorbell());
    violated(&a, "not allocated");
    a.ring(control.with_qpn(u24::new(0xabc)));
    violated(&a, "names QP 0xabc");
    a.write_uar(0x100, &control.doorbell());
    violated(&a, "no doorbell");
    a.write_uar(REGISTER, &control.doorbell()[..2]);
    violated(&a, "no doorbell");
    assert_eq!(a.outcomes(), []);
}

#[test]
fn a_qp_must_be_ready_to_send() {
    let mut a = RC.end(Scene::new(Profile::cx8()));
    a.post(nop());
    assert_eq!(a.outcomes(), []);
    violated(&a, "not ready to send");
}

#[test]
fn a_record_that_goes_back_or_overfills_the_ring_stops_the_qp() {
    for count in [1, ENTRIES as u16 + 3] {
        let (_, mut a, b) = RC.pair();
        a.function.add_link_fault(LinkFault::drop().repeated());
        a.post(a.put(&b, 0, 8));
        a.post(a.put(&b, 0, 8));
        assert_eq!(a.outcomes(), []);
        let control = a.place(nop());
        a.set_send_record(count);
        a.ring(control);
        assert_eq!(a.outcomes(), [(0, FLUSHED), (1, FLUSHED)]);
        assert_eq!(a.event_types(), [EventType::WQ_CATAS_ERROR]);
        violated(&a, "back or over unfinished WQEs");
    }
}

#[test]
fn a_full_ring_runs_and_its_index_wraps() {
    let (_, mut a, _b) = RC.pair();
    for _ in 0..(1 << 16) / ENTRIES + 1 {
        (1..ENTRIES).for_each(|_| _ = a.place(nop().unsignalled()));
        a.post(nop());
        assert_eq!(a.outcomes(), [(a.producer.wrapping_sub(1), OK)]);
    }
    blameless(&a);
}

#[test]
fn a_doorbell_that_another_overwrites_in_memory_is_not_lost() {
    let (_, mut a, b) = RC.pair();
    let page = a.function.uar_page(a.uar.value()).unwrap();
    // A second QP on the same page, whose rings lie in the data.
    let mut command = a.qp(ServiceType::RC).with_wq_umem_offset(crate::scene::DATA);
    command.qpc_mut().set_dbr_addr(512);
    command.qpc_mut().set_rq_type(RqType::ZERO_LENGTH);
    command.qpc_mut().set_log_rq_size(crate::scene::log(1));
    let second = a.run(&command).unwrap().qpn();
    Scene::connect(&a, second, &b, b.qpn);

    let lost = recorded(&mut a);
    let seen = lost.with_qpn(second).with_ce(CompletionMode::ON_ERROR);
    a.write(a.address(0), &seen.to_array());
    let record = QpDoorbellRecord::new().with_send(DoorbellCounter::new().with_counter(1));
    a.write(a.memory + 512, &record.to_array());
    for control in [lost, seen] {
        // SAFETY: the register is inside the page, which lives as long as the function.
        unsafe { page.add(REGISTER).cast().write(control.doorbell()) };
    }
    assert_eq!(a.outcomes(), [(0, OK)]);
    blameless(&a);
}

#[test]
fn a_transition_does_not_undo_the_failure_of_an_earlier_doorbell() {
    let (_, mut a, _b) = RC.pair();
    let (page, control) = (a.function.uar_page(a.uar.value()).unwrap(), a.place(nop()));
    a.set_send_record(1000);
    // SAFETY: the register is inside the page, which lives as long as the function.
    unsafe { page.add(REGISTER).cast().write(control.doorbell()) };
    a.run(&Rts2rtsQpIn::new().with_qpn(a.qpn)).unwrap();
    assert_eq!(a.state(), QpState::ERR);
}

#[test]
fn an_unmapped_ring_is_a_violation_and_no_access() {
    let (_, mut a, _b) = RC.pair();
    let control = recorded(&mut a);
    a.function.unmap(a.block(0), 64);
    a.ring(control);
    assert_eq!(a.outcomes(), [(0, MALFORMED)]);
    violated(&a, "not mapped for reading");
}
