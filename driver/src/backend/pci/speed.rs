//! The speed of the link, from the register PTYS.

use mlx5_prm::{
    EthernetLinkMode as Mode, ExtendedLinkMode as Extended, IbLinkSpeed as Lane,
    IbLinkWidth as Width, PtysProtocol, PtysReg,
};

/// Each speed in Mb/s, with the modes that have it.
const MODES: &[(u32, &[Mode])] = &[
    (100, &[Mode::BASE_100M_TX]),
    (1_000, &[Mode::BASE_1G_CX, Mode::BASE_1G_KX, Mode::BASE_1G_T]),
    (
        10_000,
        &[
            Mode::BASE_10G_CX4,
            Mode::BASE_10G_KX4,
            Mode::BASE_10G_KR,
            Mode::BASE_10G_CR,
            Mode::BASE_10G_SR,
            Mode::BASE_10G_ER,
            Mode::BASE_10G_T,
        ],
    ),
    (20_000, &[Mode::BASE_20G_KR2]),
    (25_000, &[Mode::BASE_25G_CR, Mode::BASE_25G_KR, Mode::BASE_25G_SR]),
    (40_000, &[Mode::BASE_40G_CR4, Mode::BASE_40G_KR4, Mode::BASE_40G_SR4, Mode::BASE_40G_LR4]),
    (50_000, &[Mode::BASE_50G_SR2, Mode::BASE_50G_CR2, Mode::BASE_50G_KR2]),
    (56_000, &[Mode::BASE_56G_R4]),
    (
        100_000,
        &[Mode::BASE_100G_CR4, Mode::BASE_100G_SR4, Mode::BASE_100G_KR4, Mode::BASE_100G_LR4],
    ),
];
const EXTENDED_MODES: &[(u32, &[Extended])] = &[
    (100, &[Extended::RATE_100M]),
    (1_000, &[Extended::RATE_1G]),
    (5_000, &[Extended::RATE_5G]),
    (10_000, &[Extended::RATE_10G]),
    (25_000, &[Extended::RATE_25G]),
    (40_000, &[Extended::RATE_40G_X4]),
    (50_000, &[Extended::RATE_50G_X2, Extended::RATE_50G]),
    (100_000, &[Extended::RATE_100G_X4, Extended::RATE_100G_X2, Extended::RATE_100G]),
    (200_000, &[Extended::RATE_200G_X4, Extended::RATE_200G_X2, Extended::RATE_200G]),
    (400_000, &[Extended::RATE_400G_X8, Extended::RATE_400G_X4, Extended::RATE_400G_X2]),
    (800_000, &[Extended::RATE_800G_X8, Extended::RATE_800G_X4]),
    (1_600_000, &[Extended::RATE_1600G_X8]),
];
/// The nominal speed of one lane, as Linux shows it.
const LANES: [(u32, Lane); 9] = [
    (2_500, Lane::SDR),
    (5_000, Lane::DDR),
    (10_000, Lane::QDR),
    (10_000, Lane::FDR10),
    (14_000, Lane::FDR),
    (25_000, Lane::EDR),
    (50_000, Lane::HDR),
    (100_000, Lane::NDR),
    (200_000, Lane::XDR),
];
const WIDTHS: [(u32, Width); 5] =
    [(1, Width::X1), (2, Width::X2), (4, Width::X4), (8, Width::X8), (12, Width::X12)];

/// The speed in Mb/s that an answer shows, if it shows one.
pub(super) fn megabits(answer: &PtysReg) -> Option<u32> {
    if answer.proto_mask() == PtysProtocol::INFINIBAND {
        let (lane, _) = LANES.iter().find(|(_, it)| answer.ib_speeds_oper().contains(*it))?;
        let (lanes, _) = WIDTHS.iter().find(|(_, it)| answer.ib_widths_oper().contains(*it))?;
        return Some(lane * lanes);
    }
    // As in Linux, a card that has the extended modes reports only in those.
    let known = match answer.ext_eth_proto_capability() {
        0 => speed_of(MODES, |mode| answer.eth_modes_oper().contains(mode)),
        _ => speed_of(EXTENDED_MODES, |mode| answer.ext_eth_modes_oper().contains(mode)),
    };
    known.or(Some(100 * u32::from(answer.data_rate_oper())).filter(|&rate| rate > 0))
}

fn speed_of<M: Copy>(table: &[(u32, &[M])], is_on: impl Fn(M) -> bool) -> Option<u32> {
    table.iter().find(|(_, modes)| modes.iter().any(|&mode| is_on(mode))).map(|&(speed, _)| speed)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The numbers of the bits are those of Linux's `port.h` and `ib_verbs.h`.
    #[test]
    fn each_way_of_reporting_gives_its_speed() {
        let subnet = PtysReg::new().with_proto_mask(PtysProtocol::INFINIBAND);
        let old = PtysReg::new().with_proto_mask(PtysProtocol::ETHERNET);
        let new = old.with_ext_eth_proto_capability(1);
        for (answer, speed) in [
            (subnet.with_ib_proto_oper(128).with_ib_link_width_oper(4), Some(400_000)),
            (subnet.with_ib_proto_oper(64).with_ib_link_width_oper(2), Some(100_000)),
            (subnet, None),
            (old.with_eth_proto_oper(1 << 27), Some(25_000)),
            (new.with_ext_eth_proto_oper(1 << 16).with_eth_proto_oper(1), Some(400_000)),
            (new.with_ext_eth_proto_oper(1 << 20), Some(800_000)),
            (new.with_ext_eth_proto_oper(1 << 30).with_data_rate_oper(32_000), Some(3_200_000)),
            (new, None),
        ] {
            assert_eq!(megabits(&answer), speed);
        }
    }
}
