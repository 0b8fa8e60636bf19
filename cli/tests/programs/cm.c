/* librdmacm, as its manual pages describe it. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <sys/wait.h>

#include "check.h"

static struct rdma_event_channel *channel;
static struct rdma_cm_event last;
static char data[256];

static struct sockaddr *at(const char *ip, uint16_t port) {
    static struct sockaddr_storage storage;
    struct sockaddr_in v4 = {AF_INET, port};
    struct sockaddr_in6 v6 = {AF_INET6, port};
    if (inet_pton(AF_INET, ip, &v4.sin_addr)) return memcpy(&storage, &v4, sizeof v4);
    CHECK(inet_pton(AF_INET6, ip, &v6.sin6_addr));
    return memcpy(&storage, &v6, sizeof v6);
}

/* Takes the next event into `last` and `data`, and gives its id. */
static struct rdma_cm_id *expect(struct rdma_event_channel *from, enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(from, &event));
    last = *event;
    if (last.event != type) fprintf(stderr, "%s, status %d\n", rdma_event_str(last.event), last.status);
    CHECK(last.event == type);
    if (last.param.conn.private_data_len) memcpy(data, last.param.conn.private_data, last.param.conn.private_data_len);
    CHECK(!rdma_ack_cm_event(event));
    return last.id;
}

/* With a channel of its own. */
static struct rdma_cm_id *new_id(enum rdma_port_space space) {
    struct rdma_cm_id *id;
    CHECK((channel = rdma_create_event_channel()) && !rdma_create_id(channel, &id, &channel, space));
    return id;
}

static struct rdma_cm_id *listening(const char *ip, enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(space);
    CHECK(!rdma_bind_addr(id, at(ip, 0)) && rdma_get_src_port(id) && !rdma_listen(id, 1));
    return id;
}

static void give_qp(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr init = {.cap = {4, 4, 1, 1, 16}, .qp_type = id->qp_type, .sq_sig_all = 1};
    CHECK(!rdma_create_qp(id, NULL, &init) && id->send_cq && id->recv_cq && id->pd);
}

static struct rdma_cm_id *routed(const char *ip, uint16_t port, enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(space);
    CHECK(!rdma_resolve_addr(id, NULL, at(ip, port), 1000));
    CHECK(expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED) == id && id->verbs && id->port_num == 1);
    CHECK(!rdma_resolve_route(id, 1000) && expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED));
    CHECK(id->route.num_paths == 1 && rdma_get_dst_port(id) == port);
    give_qp(id);
    return id;
}

static void destroy(struct rdma_cm_id *id) {
    rdma_destroy_qp(id);
    CHECK(!rdma_destroy_id(id));
}

static void connect_at(const char *bound, const char *asked) {
    struct rdma_cm_id *listener = listening(bound, RDMA_PS_TCP);
    struct rdma_cm_id *client = routed(asked, rdma_get_src_port(listener), RDMA_PS_TCP);
    struct rdma_conn_param hello = {"hello", 6, .responder_resources = 2, .initiator_depth = 3, .retry_count = 5, .rnr_retry_count = 4};
    CHECK(!rdma_connect(client, &hello));

    struct rdma_cm_id *server = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_conn_param seen = last.param.conn;
    CHECK(last.listen_id == listener && server->context == listener->context && !strcmp(data, "hello"));
    CHECK(seen.responder_resources == 3 && seen.initiator_depth == 2 && seen.private_data_len == 56);
    CHECK(seen.qp_num == client->qp->qp_num && rdma_get_dst_port(server) == rdma_get_src_port(client));
    CHECK(!memcmp(rdma_get_local_addr(server), rdma_get_peer_addr(client), sizeof(struct sockaddr_in6)));
    give_qp(server);
    char inbox[16] = "";
    struct ibv_mr *mr = rdma_reg_msgs(server, inbox, sizeof inbox);
    CHECK(!rdma_post_recv(server, NULL, inbox, sizeof inbox, mr) && !rdma_post_recv(server, NULL, inbox, 1, mr));
    CHECK(!rdma_accept(server, &(struct rdma_conn_param){"welcome", 8, RDMA_MAX_RESP_RES, 1}));
    CHECK(expect(client->channel, RDMA_CM_EVENT_ESTABLISHED) && !strcmp(data, "welcome"));
    CHECK(expect(listener->channel, RDMA_CM_EVENT_ESTABLISHED) == server);

    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(!ibv_query_qp(server->qp, &attr, IBV_QP_STATE | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY, &init));
    CHECK(attr.qp_state == IBV_QPS_RTS && attr.retry_cnt == 5 && attr.rnr_retry == 4);
    struct ibv_wc wc;
    CHECK(!rdma_post_send(client, NULL, "ping", 5, NULL, IBV_SEND_INLINE));
    CHECK(rdma_get_recv_comp(server, &wc) == 1 && !wc.status && !strcmp(inbox, "ping"));

    CHECK(!rdma_disconnect(client) && expect(listener->channel, RDMA_CM_EVENT_DISCONNECTED));
    CHECK(!rdma_disconnect(server) && expect(client->channel, RDMA_CM_EVENT_DISCONNECTED));
    CHECK(rdma_get_recv_comp(server, &wc) == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
    CHECK(expect(client->channel, RDMA_CM_EVENT_TIMEWAIT_EXIT) && !rdma_dereg_mr(mr));
    destroy(server), destroy(client), destroy(listener);
}

static void connection(void) {
    connect_at("0.0.0.0", "127.0.0.1");
}

static void ipv6(void) {
    connect_at("::", "::1");
}

static void refusals(void) {
    struct rdma_cm_id *listener = listening("127.0.0.1", RDMA_PS_TCP);
    uint16_t port = rdma_get_src_port(listener);
    CHECK(!rdma_connect(routed("127.0.0.1", port, RDMA_PS_TCP), NULL));
    CHECK(!rdma_reject(expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST), "full", 5));
    CHECK(expect(channel, RDMA_CM_EVENT_REJECTED) && last.status == 28 && !strcmp(data, "full"));

    /* The port stays bound, so no other process can be listening on it. */
    struct rdma_cm_id *idle = new_id(RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(idle, at("127.0.0.1", 0)));
    CHECK(!rdma_connect(routed("127.0.0.1", rdma_get_src_port(idle), RDMA_PS_TCP), NULL));
    CHECK(expect(channel, RDMA_CM_EVENT_REJECTED) && last.status == 8);

    /* A client with a QP of its own can refuse the answer. */
    struct rdma_cm_id *client = routed("127.0.0.1", port, RDMA_PS_TCP);
    rdma_destroy_qp(client);
    CHECK(!rdma_connect(client, &(struct rdma_conn_param){.qp_num = 1000}));
    struct rdma_cm_id *server = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    give_qp(server);
    CHECK(!rdma_accept(server, NULL) && expect(channel, RDMA_CM_EVENT_CONNECT_RESPONSE));
    CHECK(!rdma_reject(client, "no", 3) && expect(listener->channel, RDMA_CM_EVENT_REJECTED) && !strcmp(data, "no"));
}

static void late_server(void) {
    struct rdma_cm_id *late = new_id(RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(late, at("127.0.0.1", 0)));
    struct rdma_cm_id *client = routed("127.0.0.1", rdma_get_src_port(late), RDMA_PS_TCP);
    CHECK(!rdma_connect(client, NULL) && !usleep(5000) && !rdma_listen(late, 1));
    CHECK(expect(late->channel, RDMA_CM_EVENT_CONNECT_REQUEST));
}

static void datagram_service(void) {
    struct rdma_cm_id *listener = listening("0.0.0.0", RDMA_PS_UDP);
    struct rdma_cm_id *client = routed("127.0.0.1", rdma_get_src_port(listener), RDMA_PS_UDP);
    CHECK(!rdma_connect(client, NULL));
    struct rdma_cm_id *server = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    give_qp(server);
    CHECK(server->qp->state == IBV_QPS_RTS && !rdma_accept(server, NULL));
    CHECK(expect(client->channel, RDMA_CM_EVENT_ESTABLISHED));
    CHECK(last.param.ud.qp_num == server->qp->qp_num && last.param.ud.qkey == RDMA_UDP_QKEY);
    CHECK(!ibv_destroy_ah(ibv_create_ah(client->pd, &last.param.ud.ah_attr)));
    destroy(server), destroy(client), destroy(listener);
}

/* Ports at 127.0.0.1 are the machine's, and a process that exits disconnects. */
static void two_processes(void) {
    struct rdma_cm_id *listener = listening("0.0.0.0", RDMA_PS_TCP);
    uint16_t port = rdma_get_src_port(listener);
    if (!fork()) {
        FAILS(rdma_listen(listener, 1), EINVAL);
        FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), at("127.0.0.1", port)), EADDRINUSE);
        CHECK(!rdma_connect(routed("127.0.0.1", port, RDMA_PS_TCP), NULL));
        expect(channel, RDMA_CM_EVENT_ESTABLISHED);
        exit(0);
    }
    struct rdma_cm_id *server = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    give_qp(server);
    CHECK(!rdma_accept(server, NULL) && expect(channel, RDMA_CM_EVENT_ESTABLISHED));
    int status;
    CHECK(expect(channel, RDMA_CM_EVENT_DISCONNECTED) && wait(&status) > 0 && !status);
}

static void *take_event(void *from) {
    return expect(from, RDMA_CM_EVENT_ADDR_CHANGE);
}

static int is_readable(struct rdma_event_channel *which) {
    return poll(&(struct pollfd){which->fd, POLLIN}, 1, 0);
}

static void channels(void) {
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_event_channel *other = rdma_create_event_channel();
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, take_event, channel) && !usleep(20000) && !pthread_cancel(thread));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);

    struct rdma_cm_event *event;
    CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK) && !is_readable(channel));
    FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
    CHECK(!rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), 1000) && is_readable(channel));
    CHECK(!rdma_migrate_id(id, other) && id->channel == other && !is_readable(channel));
    CHECK(expect(other, RDMA_CM_EVENT_ADDR_RESOLVED) == id && !is_readable(other));
    CHECK(!rdma_resolve_route(id, 1000) && is_readable(other) && !rdma_destroy_id(id) && !is_readable(other));

    CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), 1000));
    CHECK(id->event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
    struct ibv_srq_init_attr shared = {.attr = {16, 1}};
    CHECK(!rdma_create_srq(id, NULL, &shared));
    give_qp(id);
    CHECK(id->qp->srq == id->srq);
    rdma_destroy_ep(id);
}

static void *take_address(void *from) {
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(from, &event) && !rdma_ack_cm_event(event));
    return NULL;
}

static void threads(void) {
    struct rdma_cm_id *id;
    pthread_t waiting[2];
    CHECK(!rdma_destroy_id(new_id(RDMA_PS_TCP)));
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < 2; i++) CHECK(!pthread_create(&waiting[i], NULL, take_address, channel));
        usleep(2000);
        for (int i = 0; i < 2; i++)
            CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), 1));
        for (int i = 0; i < 2; i++) CHECK(!pthread_join(waiting[i], NULL));
    }
    /* One that comes just too late sleeps, as it would have a moment before. */
    rdma_destroy_event_channel(channel);
    CHECK(!pthread_create(waiting, NULL, take_address, channel) && !usleep(20000));
    CHECK(!pthread_cancel(*waiting) && !pthread_join(*waiting, NULL));
}

/* Each has a port of its own, and their unread events are no backlog of the listener's. */
static void many_clients(void) {
    static char is_used[1 << 16];
    struct rdma_cm_id *listener = listening("127.0.0.1", RDMA_PS_TCP), *id;
    for (int i = 0; i < 1100; i++) {
        CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), 1));
        CHECK(!is_used[rdma_get_src_port(id)]++);
    }
    CHECK(!rdma_connect(routed("127.0.0.1", rdma_get_src_port(listener), RDMA_PS_TCP), NULL) && !usleep(200000));
    for (int i = 0; i < 1100; i++) expect(listener->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!is_readable(channel) && expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST));
}

static void leave(int signal) {
    exit(0);
}

static void exit_in_handler(void) {
    struct ibv_pd *pd = listening("127.0.0.1", RDMA_PS_TCP)->pd;
    timer_t timer;
    struct sigevent notice = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGINT};
    CHECK(signal(SIGINT, leave) != SIG_ERR && !timer_create(CLOCK_MONOTONIC, &notice, &timer));
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 5000000}, NULL));
    while (getpid() % 2) rdma_ack_cm_event(NULL);
    for (;;) ibv_dereg_mr(ibv_reg_mr(pd, data, sizeof data, 0));
}

static void mistakes(void) {
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *other, forged = {0};
    FAILS(rdma_create_id(channel, NULL, NULL, RDMA_PS_TCP), EINVAL);
    FAILS(rdma_create_id(channel, &other, NULL, 1), EINVAL);
    FAILS(rdma_create_id(channel, &other, NULL, RDMA_PS_IB), EOPNOTSUPP);
    FAILS(rdma_destroy_id(&forged), EINVAL);
    FAILS(rdma_ack_cm_event(NULL), EINVAL);
    FAILS(rdma_bind_addr(id, NULL), EINVAL);
    FAILS(rdma_bind_addr(id, at("127.88.255.254", 0)), EADDRNOTAVAIL);
    FAILS(rdma_resolve_route(id, 1), EINVAL);
    FAILS(rdma_connect(id, NULL), EINVAL);
    FAILS(rdma_accept(id, NULL), EINVAL);
    FAILS(rdma_disconnect(id), EINVAL);
    FAILS(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC}), EINVAL);
    FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, data, 2), EINVAL);
    FAILS(rdma_set_option(id, 9, 9, data, 1), ENOSYS);
    FAILS(rdma_leave_multicast(id, at("239.1.1.1", 0)), EADDRNOTAVAIL);
    FAILS(rsocket(AF_INET, SOCK_STREAM, 0), EOPNOTSUPP);

    struct rdma_cm_id *listener = listening("0.0.0.0", RDMA_PS_TCP);
    FAILS(rdma_bind_addr(id, at("127.0.0.1", rdma_get_src_port(listener))), EADDRNOTAVAIL);
    FAILS(rdma_bind_addr(id, at("127.0.0.1", rdma_get_src_port(listening("127.0.0.1", RDMA_PS_TCP)))), EADDRINUSE);
    other = routed("127.0.0.1", rdma_get_src_port(listener), RDMA_PS_TCP);
    FAILS(rdma_connect(other, &(struct rdma_conn_param){data, 57}), EINVAL);
    FAILS(rdma_connect(other, &(struct rdma_conn_param){.initiator_depth = 254}), EINVAL);
    CHECK(!strcmp(rdma_event_str(99), "UNKNOWN EVENT"));
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    CASE(connection)
    CASE(ipv6)
    CASE(refusals)
    CASE(late_server)
    CASE(datagram_service)
    CASE(two_processes)
    CASE(channels)
    CASE(threads)
    CASE(many_clients)
    CASE(exit_in_handler)
    CASE(mistakes)
    return 2;
}
