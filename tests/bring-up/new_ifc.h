/* An invented header: the RoCE page with two fields that no card has. */
struct mlx5_ifc_roce_cap_bits {
	u8 roce_apm[0x1];
	u8 reserved_at_1[0x3];
	u8 sw_r_roce_src_udp_port[0x1];
	u8 fl_rc_qp_when_roce_disabled[0x1];
	u8 fl_rc_qp_when_roce_enabled[0x1];
	u8 roce_cc_general[0x1];
	u8 qp_ooo_transmit_default[0x1];
	u8 packet_spray[0x1];
	u8 reserved_at_a[0x14];
	u8 qp_ts_format[0x2];

	u8 reserved_at_20[0x1b];
	u8 log_max_spray_paths[0x5];

	u8 reserved_at_40[0x4c];
	u8 l3_type[0x4];
	u8 reserved_at_90[0x8];
	u8 roce_version[0x8];

	u8 reserved_at_a0[0x10];
	u8 r_roce_dest_udp_port[0x10];
	u8 r_roce_max_src_udp_port[0x10];
	u8 r_roce_min_src_udp_port[0x10];
	u8 reserved_at_e0[0x10];
	u8 roce_address_table_size[0x10];

	u8 reserved_at_100[0x700];
};
