/* A QP that talks to itself, for the options that disturb it and the messages that explain it. */
#include <infiniband/verbs.h>
#include <net/if.h>
#include <pthread.h>
#include <sys/wait.h>

#include "check.h"

enum { HALF = 1 << 17, DATAGRAMS = 200, SLOT = 64, QKEY = 7 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct ibv_ah_attr itself = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1};
static unsigned char source[2 * HALF], *const target = source + HALF;

static void set_up(enum ibv_qp_type type, int entries) {
    struct ibv_device **list = ibv_get_device_list(NULL);
    CHECK(list && (context = ibv_open_device(list[0])) && (pd = ibv_alloc_pd(context)));
    ibv_free_device_list(list);
    CHECK(!ibv_query_gid(context, 1, 0, &itself.grh.dgid));
    CHECK(mr = ibv_reg_mr(pd, source, sizeof source, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    CHECK((channel = ibv_create_comp_channel(context)) && (cq = ibv_create_cq(context, entries, NULL, channel, 0)));
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {512, 512, 1, 1}, .qp_type = type};
    CHECK(qp = ibv_create_qp(pd, &init));
    struct ibv_qp_attr attr = {
        .port_num = 1, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .ah_attr = itself,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .timeout = 12, .retry_cnt = 7,
    };
    int rc = type == IBV_QPT_RC;
    int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY),
        rc * (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
              IBV_QP_MIN_RNR_TIMER),
        IBV_QP_SQ_PSN | rc * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
}

static void tear_down(void) {
    CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd));
    CHECK(!ibv_destroy_comp_channel(channel) && !ibv_close_device(context));
}

static struct ibv_wc completion(void) {
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc)) {}
    return wc;
}

/* Writes `count` pieces of the source, each to the start of the target, with one doorbell. */
static void write_pieces(int count, unsigned length, unsigned lkey) {
    struct ibv_sge pieces[count];
    struct ibv_send_wr list[count], *bad;
    for (int i = 0; i < count; i++) {
        pieces[i] = (struct ibv_sge){(uintptr_t)source + i * length, length, lkey};
        list[i] = (struct ibv_send_wr){
            .wr_id = 0xabc, .next = i + 1 < count ? &list[i + 1] : NULL, .sg_list = &pieces[i], .num_sge = 1,
            .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {(uintptr_t)target, mr->rkey},
        };
    }
    CHECK(!ibv_post_send(qp, list, &bad));
}

static void copy(void) {
    set_up(IBV_QPT_RC, 16);
    for (int i = 0; i < HALF; i++) source[i] = i % 251;
    write_pieces(1, HALF, mr->lkey);
    enum ibv_wc_status status = completion().status;
    puts(status ? ibv_wc_status_str(status) : memcmp(source, target, HALF) ? "damaged" : "intact");
    tear_down();
}

/* Prints which of eight writes to one place has landed last, for each of 40 rounds. */
static void overlapping(void) {
    set_up(IBV_QPT_RC, 16);
    for (int i = 0; i < 8; i++) source[i] = '0' + i;
    for (int round = 0; round < 40; round++) {
        write_pieces(8, 1, mr->lkey);
        for (int i = 0; i < 8; i++) CHECK(!completion().status);
        putchar(*target);
    }
    tear_down();
}

/* Sends numbered datagrams, and prints the numbers as they arrive. */
static void datagrams(void) {
    set_up(IBV_QPT_UD, 1024);
    struct ibv_ah *ah = ibv_create_ah(pd, &itself);
    for (int i = 0; i < 2 * DATAGRAMS; i++) {
        struct ibv_sge slot = {(uintptr_t)target + i * SLOT, SLOT, mr->lkey};
        struct ibv_recv_wr receive = {.wr_id = i, .sg_list = &slot, .num_sge = 1}, *bad;
        CHECK(!ibv_post_recv(qp, &receive, &bad));
    }
    struct ibv_send_wr list[DATAGRAMS], *bad;
    for (int i = 0; i < DATAGRAMS; i++) {
        int last = i + 1 == DATAGRAMS;
        list[i] = (struct ibv_send_wr){
            .next = last ? NULL : &list[i + 1], .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = i,
            .send_flags = last * IBV_SEND_SIGNALED, .wr.ud = {ah, qp->qp_num, QKEY},
        };
    }
    CHECK(!ibv_post_send(qp, list, &bad));
    /* Late ones get a tenth of a second after the last send. */
    for (int idle = 0, sent = 0; idle < 100; idle += sent) {
        for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc); idle = 0) {
            CHECK(!wc.status);
            if (wc.opcode == IBV_WC_RECV) printf("%u ", wc.imm_data);
            else sent = 1;
        }
        usleep(1000);
    }
    CHECK(!ibv_destroy_ah(ah));
    tear_down();
}

/* What the crates sideway and ibverbs take for granted. */
static void addresses(void) {
    for (itself.grh.sgid_index = 0; itself.grh.sgid_index < 4; itself.grh.sgid_index++) {
        set_up(IBV_QPT_RC, 16);
        struct ibv_gid_entry entry;
        CHECK(!ibv_query_gid_ex(context, 1, itself.grh.sgid_index, &entry, 0));
        CHECK(entry.gid_type == IBV_GID_TYPE_ROCE_V2 && entry.ndev_ifindex == if_nametoindex("lo"));
        write_pieces(1, 8, mr->lkey);
        CHECK(!completion().status);
        tear_down();
    }
    CHECK(!strcmp(ibv_get_device_name(&(struct ibv_device){.name = "mock"}), "mock"));
}

static void bad_key(void) {
    set_up(IBV_QPT_RC, 16);
    write_pieces(3, 8, 0xbad00);
    CHECK(completion().status == IBV_WC_LOC_PROT_ERR && completion().status == IBV_WC_WR_FLUSH_ERR);
    tear_down();
}

static void overrun(void) {
    set_up(IBV_QPT_RC, 1);
    write_pieces(200, 8, mr->lkey);
    struct ibv_async_event event;
    do {
        CHECK(!ibv_get_async_event(context, &event));
        ibv_ack_async_event(&event);
    } while (event.event_type != IBV_EVENT_CQ_ERR);
    tear_down();
}

static void leak(void) {
    set_up(IBV_QPT_RC, 16);
    CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
}

/* A child has a device of its own, and its parent's objects are not its leaks. */
static void forked(void) {
    CHECK(!ibv_fork_init());
    set_up(IBV_QPT_RC, 16);
    if (!fork()) {
        copy();
        exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && !status);
    write_pieces(1, 8, mr->lkey);
    CHECK(!completion().status && !atexit(tear_down));
}

static void *churn(void *unused) {
    for (;;) {
        CHECK(!ibv_destroy_ah(ibv_create_ah(pd, &itself)));
        pthread_testcancel();
    }
}

/* Children use and close the inherited context while a thread of the parent is in the library. */
static void busy_parent(void) {
    set_up(IBV_QPT_RC, 16);
    pthread_t thread;
    CHECK(!ibv_req_notify_cq(cq, 0) && !pthread_create(&thread, NULL, churn, NULL));
    for (int i = 0, status; i < 300; i++) {
        if (!fork()) {
            alarm(20);
            if (i) _exit(ibv_destroy_cq(cq));
            _exit(ibv_query_device(context, &(struct ibv_device_attr){}) || ibv_close_device(context));
        }
        CHECK(wait(&status) > 0 && !status);
    }
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
    write_pieces(1, 8, mr->lkey);
    CHECK(!ibv_get_cq_event(channel, &cq, &(void *){0}));
}

static void *doomed(void *is_done) {
    CHECK(!pthread_cancel(pthread_self()));
    set_up(IBV_QPT_RC, 16);
    write_pieces(1, 8, 0xbad00);
    *(int *)is_done = completion().status == IBV_WC_LOC_PROT_ERR;
    ibv_get_cq_event(channel, &cq, &(void *){0});
    return NULL;
}

/* A thread is cancelled only where it sleeps. */
static void cancelled(void) {
    pthread_t thread;
    void *result;
    int is_done = 0;
    CHECK(!pthread_create(&thread, NULL, doomed, &is_done) && !pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED && is_done);
    tear_down();
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    CASE(copy)
    CASE(overlapping)
    CASE(datagrams)
    CASE(addresses)
    CASE(bad_key)
    CASE(overrun)
    CASE(leak)
    CASE(forked)
    CASE(busy_parent)
    CASE(cancelled)
    return 2;
}
