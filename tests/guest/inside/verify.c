// Moves data between mlx5_0 and mlx5_1 through the stock libmlx5 and compares every byte, which
// perftest and ucx_perftest do not. Usage: verify CASE [GID_INDEX]

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "verify.c:%d: not so: %s (errno %d)\n", __LINE__, #condition, errno); \
            exit(1); \
        } \
    } while (0)

enum {
    REGION = 1 << 20,
    DC_KEY = 0x1234,
    REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
};

static const uint32_t lengths[] = {1, 31, 32, 33, 1023, 1024, 1025, 4096, 70001};

struct side {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t *memory;
    struct ibv_ah_attr address;
};

static struct side a, b;
static uint8_t expected[REGION];
static enum ibv_mtu mtu = IBV_MTU_1024;
static uint32_t xrc_srq;

static void open_side(struct side *side, const char *name, int gid_index)
{
    struct ibv_port_attr port;

    for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++)
        if (!strcmp(ibv_get_device_name(*device), name))
            side->context = ibv_open_device(*device);
    REQUIRE(side->context);
    REQUIRE(side->pd = ibv_alloc_pd(side->context));
    REQUIRE(side->cq = ibv_create_cq(side->context, 64, NULL, NULL, 0));
    // The region starts in the middle of a page.
    REQUIRE(side->memory = aligned_alloc(4096, REGION + 4096));
    side->memory += 520;
    REQUIRE(side->mr = ibv_reg_mr(side->pd, side->memory, REGION,
                                  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE));
    REQUIRE(!ibv_query_port(side->context, 1, &port));
    side->address = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1};
    if (gid_index >= 0) {
        side->address.is_global = 1;
        side->address.grh = (struct ibv_global_route){.sgid_index = gid_index, .hop_limit = 64};
        REQUIRE(!ibv_query_gid(side->context, 1, gid_index, &side->address.grh.dgid));
    }
}

// Takes a QP to RTS with only those attributes that its transport has.
static void bring_up(struct ibv_qp *qp, const struct side *peer, int init, int rtr, int rts)
{
    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = REMOTE, .path_mtu = mtu, .ah_attr = peer->address,
        .dest_qp_num = peer->qp ? peer->qp->qp_num : 0, .rq_psn = 0xfffff0, .sq_psn = 0xfffff0,
        .max_dest_rd_atomic = 16, .max_rd_atomic = 16, .min_rnr_timer = 12, .timeout = 18,
        .retry_cnt = 7, .rnr_retry = 7,
    };

    attr.qp_state = IBV_QPS_INIT;
    REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | init));
    attr.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV | rtr));
    attr.qp_state = IBV_QPS_RTS;
    REQUIRE(!rts || !ibv_modify_qp(qp, &attr, IBV_QP_STATE | rts));
}

static const int requester =
    IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

static void connect_rc(void)
{
    int responder = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

    for (struct side *side = &a; side; side = side == &a ? &b : NULL) {
        struct ibv_qp_init_attr init = {
            .send_cq = side->cq, .recv_cq = side->cq, .qp_type = IBV_QPT_RC, .cap = {16, 16, 2, 2, 64},
        };
        REQUIRE(side->qp || (side->qp = ibv_create_qp(side->pd, &init)));
    }
    bring_up(a.qp, &b, IBV_QP_ACCESS_FLAGS, responder, requester);
    bring_up(b.qp, &a, IBV_QP_ACCESS_FLAGS, responder, requester);
}

static struct ibv_wc completion(const struct side *side)
{
    struct ibv_wc wc;
    int found;

    while (!(found = ibv_poll_cq(side->cq, 1, &wc)))
        ;
    REQUIRE(found == 1);
    return wc;
}

static enum ibv_wc_status post(const struct side *side, struct ibv_send_wr wr)
{
    struct ibv_send_wr *bad;

    wr.send_flags |= IBV_SEND_SIGNALED;
    wr.qp_type.xrc.remote_srqn = xrc_srq;
    REQUIRE(!ibv_post_send(side->qp, &wr, &bad));
    return completion(side).status;
}

// One request between the start of a's region and offset 3 of b's.
static enum ibv_wc_status transfer(enum ibv_wr_opcode opcode, uint32_t length, uint32_t rkey)
{
    struct ibv_sge sge = {(uintptr_t)a.memory, length, a.mr->lkey};

    return post(&a, (struct ibv_send_wr){.opcode = opcode, .sg_list = &sge, .num_sge = 1, .imm_data = length,
                                         .wr.rdma = {(uintptr_t)b.memory + 3, rkey}});
}

// Fills `from`, and notes what `region` must hold once the bytes have arrived at `offset`.
static void prepare(uint8_t *from, const uint8_t *region, size_t offset, uint32_t length)
{
    for (uint32_t i = 0; i < length; i++)
        from[i] = random();
    memcpy(expected, region, REGION);
    memcpy(expected + offset, from, length);
}

#define EACH_LENGTH(n) for (const uint32_t *n = lengths; n < lengths + sizeof lengths / sizeof *n; n++)

// Writes, reads if `reliable`, and sends, which go to `srq` if there is one.
static void move_each_length(bool reliable, struct ibv_srq *srq)
{
    EACH_LENGTH(n) {
        struct ibv_sge sge = {(uintptr_t)b.memory + 5, REGION - 5, b.mr->lkey};
        struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1}, *bad;

        prepare(a.memory, b.memory, 3, *n);
        if (reliable) {
            REQUIRE(!transfer(IBV_WR_RDMA_WRITE, *n, b.mr->rkey) && !memcmp(expected, b.memory, REGION));
            prepare(b.memory + 3, a.memory, 0, *n);
            REQUIRE(!transfer(IBV_WR_RDMA_READ, *n, b.mr->rkey) && !memcmp(expected, a.memory, REGION));
        } else {
            REQUIRE(!ibv_post_recv(b.qp, &receive, &bad) && !transfer(IBV_WR_RDMA_WRITE_WITH_IMM, *n, b.mr->rkey));
            REQUIRE(!completion(&b).status && !memcmp(expected, b.memory, REGION));
        }

        prepare(a.memory, b.memory, 5, *n);
        REQUIRE(!(srq ? ibv_post_srq_recv(srq, &receive, &bad) : ibv_post_recv(b.qp, &receive, &bad)));
        REQUIRE(!transfer(IBV_WR_SEND_WITH_IMM, *n, 0));
        struct ibv_wc wc = completion(&b);
        REQUIRE(!wc.status && wc.byte_len == *n && wc.imm_data == *n && !memcmp(expected, b.memory, REGION));
    }
}

static void rc(void)
{
    connect_rc();
    move_each_length(true, NULL);
}

// Only Linux makes UC and XRC QPs, so the command comparison needs it to be asked for what we choose.
static void take_our_defaults(void)
{
    mtu = IBV_MTU_4096;
    a.address.grh.traffic_class = b.address.grh.traffic_class = 106;
}

static void uc(void)
{
    int receiver = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_ACCESS_FLAGS;
    struct ibv_qp_init_attr sending = {.send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_UC, .cap = {16, 0, 1}};
    struct ibv_qp_init_attr both = {.send_cq = b.cq, .recv_cq = b.cq, .qp_type = IBV_QPT_UC, .cap = {16, 16, 1, 1}};

    take_our_defaults();
    REQUIRE((a.qp = ibv_create_qp(a.pd, &sending)) && (b.qp = ibv_create_qp(b.pd, &both)));
    bring_up(a.qp, &b, IBV_QP_ACCESS_FLAGS, receiver, IBV_QP_SQ_PSN);
    bring_up(b.qp, &a, IBV_QP_ACCESS_FLAGS, receiver, IBV_QP_SQ_PSN);
    move_each_length(false, NULL);
}

static void xrc(void)
{
    int connection = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    struct ibv_xrcd_init_attr private = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    struct ibv_xrcd *domain = ibv_open_xrcd(b.context, &private);
    struct ibv_srq_init_attr_ex queue = {
        .attr = {16, 1}, .srq_type = IBV_SRQT_XRC, .pd = b.pd, .xrcd = domain, .cq = b.cq,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
    };
    struct ibv_qp_init_attr_ex sender = {
        .send_cq = a.cq, .qp_type = IBV_QPT_XRC_SEND, .cap = {16, 0, 1}, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = a.pd,
    };
    struct ibv_qp_init_attr_ex receiver = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
    struct ibv_srq_attr limit = {.srq_limit = 2};
    struct ibv_async_event event;
    struct ibv_srq *srq;

    take_our_defaults();
    REQUIRE(domain && (srq = ibv_create_srq_ex(b.context, &queue)) && !ibv_get_srq_num(srq, &xrc_srq));
    REQUIRE((a.qp = ibv_create_qp_ex(a.context, &sender)) && (b.qp = ibv_create_qp_ex(b.context, &receiver)));
    bring_up(a.qp, &b, IBV_QP_ACCESS_FLAGS, connection, requester);
    bring_up(b.qp, &a, IBV_QP_ACCESS_FLAGS, connection | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
             IBV_QP_TIMEOUT | IBV_QP_SQ_PSN);
    REQUIRE(!ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT) && !ibv_query_srq(srq, &limit) && limit.srq_limit == 2);
    move_each_length(true, srq);
    REQUIRE(!ibv_get_async_event(b.context, &event) && event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED);
}

static uint64_t fetch(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
    struct ibv_sge sge = {(uintptr_t)a.memory, 8, a.mr->lkey};

    REQUIRE(!post(&a, (struct ibv_send_wr){.opcode = opcode, .sg_list = &sge, .num_sge = 1,
                                           .wr.atomic = {(uintptr_t)b.memory, compare_add, swap, b.mr->rkey}}));
    return *(uint64_t *)a.memory;
}

static void atomics(void)
{
    uint64_t *word = (uint64_t *)b.memory;

    connect_rc();
    *word = 0x01020304ffffffff;
    REQUIRE(fetch(IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0) == 0x01020304ffffffff && *word == 0x0102030500000001);
    REQUIRE(fetch(IBV_WR_ATOMIC_CMP_AND_SWP, 1, 7) == 0x0102030500000001 && *word == 0x0102030500000001);
    REQUIRE(fetch(IBV_WR_ATOMIC_CMP_AND_SWP, *word, 7) == 0x0102030500000001 && *word == 7);
}

// Linux and libmlx5 move unread completions to a larger ring, and then to a smaller one.
static void resize_cq(void)
{
    static const int sizes[] = {1000, 15, 200, 15};
    struct ibv_send_wr write = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, *bad_write;
    struct ibv_recv_wr receive = {0}, *bad;
    uint64_t polled = 0;

    connect_rc();
    for (int round = 0; round < 12; round++) {
        for (int i = 0; i < 7; i++, receive.wr_id++)
            REQUIRE(!ibv_post_recv(b.qp, &receive, &bad) && !transfer(IBV_WR_RDMA_WRITE_WITH_IMM, 1, b.mr->rkey));
        REQUIRE(!ibv_resize_cq(b.cq, sizes[round % 4]) && b.cq->cqe >= sizes[round % 4]);
        while (polled < receive.wr_id) {
            struct ibv_wc wc = completion(&b);
            REQUIRE(!wc.status && wc.wr_id == polled++);
        }
    }
    REQUIRE(!ibv_post_send(b.qp, &write, &bad_write) && !completion(&b).status);
}

// A deregistered key is refused, memory stays as it was, and the next request is flushed.
static void stale_key(void)
{
    uint32_t rkey = b.mr->rkey;
    struct ibv_async_event event;

    connect_rc();
    REQUIRE(!ibv_dereg_mr(b.mr));
    prepare(a.memory, b.memory, 3, 100);
    memcpy(expected, b.memory, REGION);
    REQUIRE(transfer(IBV_WR_RDMA_WRITE, 100, rkey) == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(transfer(IBV_WR_RDMA_WRITE, 100, rkey) == IBV_WC_WR_FLUSH_ERR);
    REQUIRE(!memcmp(expected, b.memory, REGION));
    REQUIRE(!ibv_get_async_event(b.context, &event) && event.event_type == IBV_EVENT_QP_ACCESS_ERR);
}

static void memory_window(void)
{
    struct ibv_mw *window = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);

    REQUIRE(window);
    connect_rc();
    uint32_t rkey = ibv_inc_rkey(window->rkey);
    struct ibv_mw_bind_info range = {b.mr, (uintptr_t)b.memory + 3, 5000, IBV_ACCESS_REMOTE_WRITE};
    REQUIRE(!post(&b, (struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {window, rkey, range}}));
    prepare(a.memory, b.memory, 3, 5000);
    REQUIRE(!transfer(IBV_WR_RDMA_WRITE, 5000, rkey) && !memcmp(expected, b.memory, REGION));
    REQUIRE(!post(&b, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey}));
    REQUIRE(transfer(IBV_WR_RDMA_WRITE, 1, rkey) == IBV_WC_REM_ACCESS_ERR);
}

static struct ibv_qp *create_dc(const struct side *side, struct ibv_srq *srq, bool streams)
{
    struct ibv_qp_init_attr_ex init = {
        .send_cq = side->cq, .recv_cq = side->cq, .srq = srq, .qp_type = IBV_QPT_DRIVER,
        .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = side->pd,
    };
    struct mlx5dv_qp_init_attr dc = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = DC_KEY},
    };

    if (!srq) {
        init.cap = (struct ibv_qp_cap){.max_send_wr = 16, .max_send_sge = 1};
        init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        init.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;
        dc.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCI};
    }
    if (streams) {
        dc.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS;
        dc.dc_init_attr.dci_streams = (struct mlx5dv_dci_streams){1, 1};
    }
    return mlx5dv_create_qp(side->context, &init, &dc);
}

// Returns the way from a's initiator to b's target.
static struct ibv_ah *connect_dc(bool streams)
{
    struct ibv_srq *srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {16, 1}});
    struct ibv_ah *ah = ibv_create_ah(a.pd, &b.address);

    REQUIRE(srq && ah && (a.qp = create_dc(&a, NULL, streams)) && (b.qp = create_dc(&b, srq, false)));
    bring_up(a.qp, &b, 0, 0, requester);
    bring_up(b.qp, &a, IBV_QP_ACCESS_FLAGS, IBV_QP_MIN_RNR_TIMER, 0);
    return ah;
}

static void dc(void)
{
    struct ibv_ah *ah = connect_dc(false);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

    EACH_LENGTH(n) {
        for (int read = 0; read < 2; read++) {
            uint8_t *region = read ? a.memory : b.memory;

            prepare(read ? b.memory : a.memory, region, 0, *n);
            ibv_wr_start(qp);
            qp->wr_flags = IBV_SEND_SIGNALED;
            (read ? ibv_wr_rdma_read : ibv_wr_rdma_write)(qp, b.mr->rkey, (uintptr_t)b.memory);
            mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), ah, b.qp->qp_num, DC_KEY);
            ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.memory, *n);
            REQUIRE(!ibv_wr_complete(qp) && !completion(&a).status && !memcmp(expected, region, REGION));
        }
    }
}

static enum ibv_wc_status write_on(uint16_t stream, struct ibv_ah *ah, uint32_t rkey)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

    prepare(a.memory, b.memory, 0, 2000);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, rkey, (uintptr_t)b.memory);
    mlx5dv_wr_set_dc_addr_stream(mlx5dv_qp_ex_from_ibv_qp_ex(qp), ah, b.qp->qp_num, DC_KEY, stream);
    ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.memory, 2000);
    REQUIRE(!ibv_wr_complete(qp));
    enum ibv_wc_status status = completion(&a).status;
    REQUIRE(!status == !memcmp(expected, b.memory, REGION));
    return status;
}

// A failed stream is flushed until it is reset, and another goes on meanwhile.
static void dc_streams(void)
{
    struct ibv_ah *ah = connect_dc(true);

    REQUIRE(write_on(1, ah, b.mr->rkey ^ 1) == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(write_on(1, ah, b.mr->rkey) == IBV_WC_WR_FLUSH_ERR && !write_on(2, ah, b.mr->rkey));
    REQUIRE(!mlx5dv_dci_stream_id_reset(a.qp, 1) && !write_on(1, ah, b.mr->rkey));
}

// A datagram for a group reaches a member on each function, of which one is its sender.
static void multicast(void)
{
    enum { QKEY = 0x1234, LID = 0xc123, GRH = 40, AT = 4096 };
    const union ibv_gid ipv4 = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}}, other = {.raw = {0xff, 0x12, [15] = 3}};
    const union ibv_gid *group = a.address.is_global ? &ipv4 : &other;
    struct ibv_ah_attr address = a.address;

    for (struct side *side = &a; side; side = side == &a ? &b : NULL) {
        struct ibv_qp_init_attr init = {
            .send_cq = side->cq, .recv_cq = side->cq, .qp_type = IBV_QPT_UD, .cap = {16, 16, 1, 1},
        };
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
        struct ibv_sge sge = {(uintptr_t)side->memory + AT, 1024, side->mr->lkey};
        struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1}, *bad;

        REQUIRE(side->qp = ibv_create_qp(side->pd, &init));
        REQUIRE(!ibv_modify_qp(side->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
        attr.qp_state = IBV_QPS_RTR;
        REQUIRE(!ibv_modify_qp(side->qp, &attr, IBV_QP_STATE));
        attr.qp_state = IBV_QPS_RTS;
        REQUIRE(!ibv_modify_qp(side->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
        REQUIRE(!ibv_attach_mcast(side->qp, group, LID) && !ibv_post_recv(side->qp, &receive, &bad));
    }
    address.is_global = address.grh.hop_limit = 1;
    address.dlid = LID;
    address.grh.dgid = *group;
    struct ibv_sge sge = {(uintptr_t)a.memory, 500, a.mr->lkey};
    struct ibv_send_wr *bad, send = {
        .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1, .wr.ud = {ibv_create_ah(a.pd, &address), 0xffffff, QKEY},
    };
    prepare(a.memory, b.memory, 0, sge.length);
    REQUIRE(send.wr.ud.ah && !ibv_post_send(a.qp, &send, &bad));
    for (struct side *side = &a; side; side = side == &a ? &b : NULL) {
        struct ibv_wc wc = completion(side);

        REQUIRE(!wc.status && wc.wc_flags & IBV_WC_GRH && wc.src_qp == a.qp->qp_num && wc.byte_len == GRH + sge.length);
        REQUIRE(!memcmp(side->memory + AT + GRH, a.memory, sge.length) && !ibv_detach_mcast(side->qp, group, LID));
    }
}

// Leaves both QPs in reset, by way of the error state. One has no receive queue.
static void teardown(void)
{
    struct ibv_qp_init_attr init = {.send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = {16, 0, 1}};

    REQUIRE(a.qp = ibv_create_qp(a.pd, &init));
    connect_rc();
    for (struct side *side = &a; side; side = side == &a ? &b : NULL) {
        REQUIRE(!ibv_modify_qp(side->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
        REQUIRE(!ibv_modify_qp(side->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE));
    }
}

// An indirect key that swaps the halves of b's first 2000 bytes.
static void indirect_key(void)
{
    struct mlx5dv_mkey_init_attr key_init = {b.pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, 4};
    struct mlx5dv_mkey *key = mlx5dv_create_mkey(&key_init);
    struct ibv_qp_init_attr_ex init = {
        .send_cq = b.cq, .recv_cq = b.cq, .qp_type = IBV_QPT_RC, .cap = {16, 16, 2, 2, 128}, .pd = b.pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
    };
    struct mlx5dv_qp_init_attr umr = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS, .send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST,
    };
    struct ibv_sge halves[] = {{(uintptr_t)b.memory + 1000, 1000, b.mr->lkey}, {(uintptr_t)b.memory, 1000, b.mr->lkey}};
    struct ibv_sge sge = {(uintptr_t)a.memory, 2000, a.mr->lkey};

    REQUIRE(key && (b.qp = mlx5dv_create_qp(b.context, &init, &umr)));
    connect_rc();
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(b.qp);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    mlx5dv_wr_mr_list(mlx5dv_qp_ex_from_ibv_qp_ex(qp), key, IBV_ACCESS_LOCAL_WRITE | REMOTE, 2, halves);
    REQUIRE(!ibv_wr_complete(qp) && !completion(&b).status);
    prepare(a.memory, b.memory, 0, 2000);
    REQUIRE(!post(&a, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
                                           .wr.rdma = {0, key->rkey}}));
    REQUIRE(!memcmp(a.memory, b.memory + 1000, 1000) && !memcmp(a.memory + 1000, b.memory, 1000));
}

// A peer writes to device memory, at an address that starts from 0 in the middle of an allocation.
static void device_memory(void)
{
    struct ibv_dm *memory = ibv_alloc_dm(b.context, &(struct ibv_alloc_dm_attr){.length = 256});
    uint8_t landed[128];

    REQUIRE(memory);
    struct ibv_mr *mr = ibv_reg_dm_mr(b.pd, memory, 64, 192, IBV_ACCESS_ZERO_BASED | IBV_ACCESS_LOCAL_WRITE | REMOTE);
    struct ibv_sge sge = {(uintptr_t)a.memory, sizeof landed, a.mr->lkey};

    REQUIRE(mr);
    connect_rc();
    prepare(a.memory, b.memory, 0, sizeof landed);
    REQUIRE(!post(&a, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
                                           .wr.rdma = {8, mr->rkey}}));
    REQUIRE(!ibv_memcpy_from_dm(landed, memory, 72, sizeof landed) && !memcmp(landed, a.memory, sizeof landed));
    REQUIRE(!ibv_dereg_mr(mr) && !ibv_free_dm(memory));
}

// The DMA engine copies, and says so on a padded and moderated CQ.
static void dma_copy(void)
{
    enum { LENGTH = 70001, TO = 100003 };
    struct mlx5dv_cq_init_attr padded = {
        .comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_FLAGS | MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
        .flags = MLX5DV_CQ_INIT_ATTR_FLAGS_CQE_PAD, .cqe_size = 128,
    };
    struct ibv_cq_ex *cq = mlx5dv_create_cq(a.context, &(struct ibv_cq_init_attr_ex){.cqe = 64}, &padded);

    REQUIRE(cq && (a.cq = ibv_cq_ex_to_cq(cq)));
    REQUIRE(!ibv_modify_cq(a.cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {4, 500}}));
    struct ibv_qp_init_attr_ex init = {
        .send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = {16, 16, 2, 2, 64}, .pd = a.pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
    };
    struct mlx5dv_qp_init_attr copies = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS, .send_ops_flags = MLX5DV_QP_EX_WITH_MEMCPY,
    };

    REQUIRE(a.qp = mlx5dv_create_qp(a.context, &init, &copies));
    connect_rc();
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
    prepare(a.memory, a.memory, TO, LENGTH);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    mlx5dv_wr_memcpy(mlx5dv_qp_ex_from_ibv_qp_ex(qp), a.mr->lkey, (uintptr_t)a.memory + TO, a.mr->lkey,
                     (uintptr_t)a.memory, LENGTH);
    REQUIRE(!ibv_wr_complete(qp) && !completion(&a).status && !memcmp(expected, a.memory, REGION));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        {"rc", rc}, {"atomics", atomics}, {"stale_key", stale_key}, {"memory_window", memory_window},
        {"indirect_key", indirect_key}, {"dc", dc}, {"resize_cq", resize_cq}, {"teardown", teardown},
        {"dc_streams", dc_streams}, {"multicast", multicast}, {"device_memory", device_memory},
        {"dma_copy", dma_copy}, {"uc", uc}, {"xrc", xrc},
    };

    for (size_t i = 0; argc > 1 && i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(argv[1], cases[i].name))
            continue;
        open_side(&a, "mlx5_0", argc > 2 ? atoi(argv[2]) : -1);
        open_side(&b, "mlx5_1", argc > 2 ? atoi(argv[2]) : -1);
        cases[i].run();
        // The kernel destroys what is left, as it does for any process that dies.
        return 0;
    }
    fputs("usage: verify CASE [GID_INDEX]\n", stderr);
    return 2;
}
