//! Holds the WQE and CQE layouts against `<infiniband/mlx5dv.h>` as the C compiler sees it.
//!
//! Run with `cargo test -p mlx5-prm --test mlx5dv`. Needs `cc` and libibverbs-dev.

use std::fs;
use std::path::Path;
use std::process::Command;

use mlx5_prm::*;

/// A C program that prints each of its conditions that does not hold.
#[derive(Default)]
struct Program(String);

impl Program {
    fn check(&mut self, condition: &str) {
        self.0 += &format!("if (!({condition})) puts({condition:?});\n");
    }

    /// Each member is a C member's name, then `=` and the fields that make it up if they differ.
    fn layout<T: Layout>(&mut self, tag: &str, members: &str) {
        self.check(&format!("sizeof(struct mlx5_{tag}) == {}", size_of::<T>()));
        for member in members.split_whitespace() {
            let (member, fields) = member.split_once('=').unwrap_or((member, member));
            let (first, last) = fields.split_once("..").unwrap_or((fields, fields));
            let [first, last] = [first, last].map(|name| T::INFO.field(name).expect(name));
            let bits = last.bit_offset() + last.bit_width() * last.count() - first.bit_offset();
            self.check(&format!(
                "8 * offsetof(struct mlx5_{tag}, {member}) == {}",
                first.bit_offset()
            ));
            self.check(&format!("8 * sizeof(((struct mlx5_{tag} *)0)->{member}) == {bits}"));
        }
    }

    /// All variants but `absent`, which this header does not name in that way.
    fn constants<T: Enum>(&mut self, prefix: &str, absent: &str) {
        for variant in T::INFO
            .variants()
            .iter()
            .filter(|variant| !absent.split_whitespace().any(|name| name == variant.name()))
        {
            self.constant(&format!("{prefix}{}", variant.name()), variant.value());
        }
    }

    fn constant(&mut self, name: &str, value: impl Into<u64>) {
        self.check(&format!("(uint32_t)(MLX5_{name}) == {}", value.into()));
    }

    /// Has `call` fill in the zeroed structure `s`, and compares that with `ours`.
    fn built(&mut self, tag: &str, call: &str, ours: impl Layout) {
        self.0 += &format!("{{ struct mlx5_{tag} s = {{0}}; {call};\n");
        self.check(&format!("!memcmp(&s, {}, sizeof s)", literal(ours.as_bytes())));
        self.0 += "}\n";
    }

    fn failures(&self) -> String {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let (source, program) = (directory.join("mlx5dv.c"), directory.join("mlx5dv"));
        let includes = ["stddef.h", "stdio.h", "string.h", "infiniband/mlx5dv.h"]
            .map(|name| format!("#include <{name}>\n"));
        fs::write(&source, format!("{}int main(void) {{\n{}}}\n", includes.concat(), self.0))
            .unwrap();
        let compiled = Command::new("cc")
            .arg(&source)
            .arg("-o")
            .arg(&program)
            .status()
            .expect("this test needs `cc`");
        assert!(compiled.success(), "compiling failed; is libibverbs-dev installed?");
        let output = Command::new(program).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    }
}

fn literal(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>())
}

fn members(c: &mut Program) {
    c.layout::<WqeCtrlSeg>("wqe_ctrl_seg", "opmod_idx_opcode=opmod..opcode qpn_ds=qpn..ds signature dci_stream_channel_id fm_ce_se imm");
    c.layout::<WqeRaddrSeg>("wqe_raddr_seg", "raddr rkey");
    c.layout::<WqeDataSeg>("wqe_data_seg", "byte_count lkey addr");
    c.layout::<WqeInlineSeg>("wqe_inl_data_seg", "byte_count=is_inline..byte_count");
    c.layout::<WqeAtomicSeg>("wqe_atomic_seg", "swap_add compare");
    c.layout::<WqeSrqNextSeg>("wqe_srq_next_seg", "next_wqe_index signature");
    c.layout::<WqeAv>("wqe_av", "key.dc_key=dc_key key.qkey.qkey=qkey dqp_dct=ext..dqp_dct stat_rate_sl=stat_rate..sl fl_mlid=fl..mlid rlid rmac tclass hop_limit rgid");
    c.layout::<WqeUmrCtrlSeg>(
        "wqe_umr_ctrl_seg",
        "flags klm_octowords translation_offset bsf_octowords mkey_mask",
    );
    c.layout::<Klm>("wqe_umr_klm_seg", "byte_count mkey address");
    c.layout::<Mkc>(
        "wqe_mkey_context_seg",
        "qpn_mkey=qpn..mkey_7_0 start_addr len bsf_octword_size translations_octword_size",
    );
    c.layout::<Cqe64>(
        "cqe64",
        "wqe_id ml_path slid hds_ip_ext l4_hdr_type_etc vlan_info imm_inval_pkey app app_op app_info byte_cnt \
         timestamp sop_drop_qpn=wqe_opcode..qpn wqe_counter signature op_own",
    );
    c.layout::<ErrCqe>(
        "err_cqe",
        "vendor_err_synd syndrome s_wqe_opcode_qpn=wqe_opcode..qpn wqe_counter signature op_own",
    );
    for (member, field) in [
        ("cqe64, flags_rqpn", Cqe64::RQPN),
        ("cqe64, srqn_uidx", Cqe64::USER_INDEX),
        ("err_cqe, srqn", ErrCqe::USER_INDEX),
        ("wqe_av, grh_gid_fl", WqeAv::FLOW_LABEL),
    ] {
        c.check(&format!(
            "8 * offsetof(struct mlx5_{member}) + 32 == {}",
            field.bit_offset() + field.bit_width()
        ));
    }
}

fn constants(c: &mut Program) {
    c.constants::<CqeSyndrome>("CQE_SYNDROME_", "");
    c.constants::<CqeOpcode>("CQE_", "");
    c.constants::<WqeOpcode>(
        "OPCODE_",
        "LSO BIND_MW GET_PSV CHECK_PSV DUMP RGET_PSV RCHECK_PSV ENHANCED_MPSW ACCESS_ASO",
    );
    c.constant("OPCODE_TSO", WqeOpcode::LSO.raw());
    c.constant("INVALID_LKEY", wqe::TERMINATOR_LKEY);
    c.constant("SEND_WQE_BB", wqe::BLOCK_BYTES as u64);
    c.constant("CQ_DOORBELL", UarPage::CQ_DOORBELL.byte_offset() as u64);
    c.constant("SND_DBR * 4", QpDoorbellRecord::SEND.byte_offset() as u64);
    c.constant("CQ_DB_REQ_NOT_SOL", CqArm::SOLICITED_ONLY.insert(0, 1));
    c.constant("INLINE_SEG", WqeInlineSeg::IS_INLINE.insert(0, 1));
    c.constant("EXTENDED_UD_AV", WqeAv::EXT.insert(0, 1));
    c.constant("INLINE_SCATTER_32", Cqe64::new().with_format(CqeFormat::SCATTER_32).op_own());
    c.constant("INLINE_SCATTER_64", Cqe64::new().with_format(CqeFormat::SCATTER_64).op_own());

    let control = WqeCtrlSeg::new();
    c.constant("WQE_CTRL_CQ_UPDATE", control.with_ce(CompletionMode::ALWAYS).fm_ce_se());
    c.constant("WQE_CTRL_SOLICITED", control.with_se(true).fm_ce_se());
    c.constant("WQE_CTRL_FENCE", control.with_fm(FenceMode::SMALL_AND_FENCE).fm_ce_se());
    c.constant(
        "WQE_CTRL_INITIATOR_SMALL_FENCE",
        control.with_fm(FenceMode::INITIATOR_SMALL).fm_ce_se(),
    );

    let umr = WqeUmrCtrlSeg::new();
    c.constant("WQE_UMR_CTRL_FLAG_INLINE", umr.with_inline(true).flags());
    c.constant(
        "WQE_UMR_CTRL_FLAG_CHECK_FREE",
        umr.with_check_free(UmrFreeCheck::FAIL_IF_IN_USE).flags(),
    );
    c.constant("WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET", umr.with_translation_offset_en(true).flags());
    c.constant("WQE_UMR_CTRL_FLAG_CHECK_QPN", umr.with_check_qpn(true).flags());
    let mask_bits = [
        ("LEN", UmrMkeyMask::LEN),
        ("START_ADDR", UmrMkeyMask::START_ADDR),
        ("SIG_ERR", UmrMkeyMask::EN_SIGERR),
        ("BSF_ENABLE", UmrMkeyMask::BSF_EN),
        ("MKEY", UmrMkeyMask::MKEY),
        ("QPN", UmrMkeyMask::QPN),
        ("ACCESS_LOCAL_WRITE", UmrMkeyMask::LW),
        ("ACCESS_REMOTE_READ", UmrMkeyMask::RR),
        ("ACCESS_REMOTE_WRITE", UmrMkeyMask::RW),
        ("ACCESS_ATOMIC", UmrMkeyMask::A),
        ("FREE", UmrMkeyMask::FREE),
    ];
    for (name, field) in mask_bits {
        c.constant(&format!("WQE_UMR_CTRL_MKEY_MASK_{name}"), field.insert(0, 1));
    }
}

/// The header's inline functions know where fields lie within its words.
fn packed_words(c: &mut Program) {
    let control = WqeCtrlSeg::new()
        .with_wqe_index(0x1234)
        .with_opcode(WqeOpcode::SEND)
        .with_opmod(0x56)
        .with_qpn(u24::new(0x789abc))
        .with_ds(u6::new(0x2d));
    c.built(
        "wqe_ctrl_seg",
        "mlx5dv_set_ctrl_seg(&s, 0x1234, 0x0a, 0x56, 0x789abc, 0, 0x2d, 0, 0)",
        control,
    );
    let data = WqeDataSeg::new().with_byte_count(Bytes::new(1)).with_lkey(2).with_addr(3);
    c.built("wqe_data_seg", "mlx5dv_set_data_seg(&s, 1, 2, 3)", data);
    let av = WqeAv::new()
        .with_dc_key(1)
        .with_ext(true)
        .with_dqp_dct(u24::new(2))
        .with_stat_rate(u4::new(3))
        .with_sl(u4::new(4))
        .with_mlid(u7::new(5))
        .with_rlid(6)
        .with_rmac(*b"abcdef")
        .with_tclass(7)
        .with_hop_limit(8)
        .with_flow_label(u20::new(9))
        .with_rgid(*b"0123456789abcdef");
    let call = r#"mlx5dv_set_dgram_seg(&s, 1, 2, 1, 0x34, 5, 6, (uint8_t *)"abcdef", 7, 8, 9, (uint8_t *)"0123456789abcdef")"#;
    c.built("wqe_datagram_seg", call, av);

    for op_own in [0x00, 0xd1, 0x26, 0x38] {
        let cqe = Cqe64::new().with_op_own(op_own);
        let values = [
            ("owner", cqe.owner().into()),
            ("se", cqe.se().into()),
            ("format", cqe.format().to_u64()),
            ("opcode", cqe.opcode().to_u64()),
        ];
        for (name, value) in values {
            c.check(&format!(
                "mlx5dv_get_cqe_{name}(&(struct mlx5_cqe64){{.op_own = {op_own}}}) == {value}"
            ));
        }
    }
}

#[test]
fn our_layouts_are_the_headers() {
    let mut program = Program::default();
    members(&mut program);
    constants(&mut program);
    packed_words(&mut program);
    // The one condition that must fail shows that failures are seen.
    program.check("0");
    assert_eq!(program.failures(), "0\n");
}
