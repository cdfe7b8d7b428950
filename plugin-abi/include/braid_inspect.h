/* Looks inside a live braid connection. SPDX-License-Identifier: Apache-2.0
 *
 * The ncclIbCast* calls have the names and layouts of RCCL's IB-CAST, so a test written for it
 * links against libnccl-net-braid.so. `comm` is what connect or accept returned. A null or closed
 * comm, or a null pointer, gives ncclInvalidArgument. No call polls or runs a timer.
 */
#ifndef BRAID_INSPECT_H
#define BRAID_INSPECT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ncclResult_t, without needing nccl.h: 0 success, 4 invalid argument, 5 invalid usage. */
#ifdef NCCL_H_
typedef ncclResult_t braidResult_t;
#else
typedef int braidResult_t;
#endif

#define BRAID_MAX_LANES 128

struct ncclIbCastSchedState {
  int nqps;    /* lanes */
  int qpIndex; /* where the next search for a token starts */
  int initTotTokens;
  int initQpTokens[BRAID_MAX_LANES];
  int activeTotTokens;
  int activeQpTokens[BRAID_MAX_LANES];
  uint32_t splitDataMin;
  bool schedInit;
  bool schedEnable;
  bool doWrr;
  bool splitData;
};

/* Array entries from nqps up are not written. splitDataMin and the last three fields read 0 until
 * the first send or ncclIbCastSetSchedParms. On a receive half, or under a policy other than cast,
 * all but nqps reads 0. */
braidResult_t ncclIbCastGetSchedState(void* comm, struct ncclIbCastSchedState* out);

/* Starts a round with these tokens, and sets the weights to match, until the next update. nqps must
 * be the connection's; no count may be negative, nor all of them 0. On a receive half it has no
 * effect; under a policy other than cast it gives ncclInvalidUsage. */
braidResult_t ncclIbCastSetTokens(void* comm, const int* qpTokens, int nqps);

/* Applies from the next send on. On a receive half it has no effect; under a policy other than cast
 * it gives ncclInvalidUsage. */
braidResult_t ncclIbCastSetSchedParms(void* comm, bool schedEnable, bool doWrr, bool splitData,
                                      uint32_t splitDataMin);

/* The arrays have an entry for each member of this end's device. RCCL's own have had other lengths
 * than 4, so take this struct from here. */
struct ncclIbCastResiliencyState {
  bool recoveryEnabled;    /* always true: a fenced lane is replaced */
  bool inProgress;         /* a lane is being fenced */
  int outstandingRequests; /* pieces that wait for such a fence */
  int outstandingRecovery; /* members in state 2 */
  int ndevs;
  int devState[4];      /* 0 ok, 1 fencing, 2 recovering, 4 recovered, 5 the connection has ended */
  int recoveryCount[4]; /* lanes that came back */
};

/* These two work under every policy, and give ncclInvalidArgument if failover is off. The count is
 * of pieces that were sent again after a fence; on a receive half it is 0. */
braidResult_t ncclIbCastGetResiliencyState(void* comm, struct ncclIbCastResiliencyState* out);
braidResult_t ncclIbCastGetRepostCount(void* comm, int* out);

/* Fields are only ever appended. */
struct braidLaneStats {
  uint64_t bytes; /* payload that the lane delivered */
  uint64_t pieces;
  uint64_t rttNs;       /* the policy's estimate; 0 where it has none */
  uint64_t resentBytes; /* sent again on other lanes after its fences */
  uint32_t fences;
  uint32_t up;    /* 1 if it carries traffic now */
  uint64_t spare; /* 1 if it is not up because it is not needed now */
};

/* It grows as a connection takes on lanes. */
braidResult_t braidGetLaneCount(void* comm, int* out);

/* Pass sizeof(struct braidLaneStats) as outSize. */
braidResult_t braidGetLaneStats(void* comm, int lane, struct braidLaneStats* out, size_t outSize);

/* A drill, and the one call here that acts at once: the lane fails as if its NIC had said so, with
 * whatever it carries. Other lanes take over and it is replaced; with failover off the connection
 * fails. A lane that is already down gives ncclInvalidUsage. */
braidResult_t braidKillLane(void* comm, int lane);

#ifdef __cplusplus
}
#endif

#endif
