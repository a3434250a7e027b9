/* A link over a socket: TCP, TLS or Unix. */
#pragma once

#include "bootstrap/oob/connection.h"
#include "transport/link.h"

/* Takes an open, raw connection, which stays its owner's to close, after the link. */
ncclResult_t tcp_link_open(struct connection *connection, struct link **link);
/* The same, for a resumable link. Its end need be no failure, so only errno says why it came. */
ncclResult_t tcp_carrier_open(struct connection *connection, struct link **link);
