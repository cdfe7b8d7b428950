/* A host in C: connects to itself, sets tokens, sends a message and reads them back. */
#define _POSIX_C_SOURCE 200809L

#include <braid_inspect.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern const struct {
  const char *name;
  int (*init)(void *logger);
  void *devices, *getProperties;
  int (*listen)(int device, void *handle, void **listener);
  int (*connect)(int device, void *handle, void **comm, void **deviceComm);
  int (*accept)(void *listener, void **comm, void **deviceComm);
  int (*regMr)(void *comm, void *data, size_t size, int type, void **mhandle);
  void *regMrDmaBuf;
  int (*deregMr)(void *comm, void *mhandle);
  int (*isend)(void *comm, void *data, int size, int tag, void *mhandle, void **request);
  int (*irecv)(void *comm, int n, void **data, int *sizes, int *tags, void **mhandles, void **request);
  void *iflush;
  int (*test)(void *request, int *done, int *sizes);
  int (*closeSend)(void *comm);
  int (*closeRecv)(void *comm);
  int (*closeListen)(void *listener);
} ncclNetPlugin_v8;

#define NET ncclNetPlugin_v8
#define HOST_MEMORY 1
#define CHECK(call)                                      \
  do {                                                   \
    int result = (call);                                 \
    if (result != 0) {                                   \
      fprintf(stderr, "%s gave %d\n", #call, result);    \
      exit(1);                                           \
    }                                                    \
  } while (0)

static void show(const char *when, void *comm) {
  struct ncclIbCastSchedState state;
  CHECK(ncclIbCastGetSchedState(comm, &state));
  printf("%s: init %d,%d active %d,%d cursor %d\n", when, state.initQpTokens[0], state.initQpTokens[1],
         state.activeQpTokens[0], state.activeQpTokens[1], state.qpIndex);
}

int main(void) {
  alarm(60);
  char handle[128];
  void *listener, *sender = NULL, *receiver = NULL;
  CHECK(NET.init(NULL));
  CHECK(NET.listen(0, handle, &listener));
  for (; !sender || !receiver; sched_yield()) {
    if (!sender) CHECK(NET.connect(0, handle, &sender, NULL));
    if (!receiver) CHECK(NET.accept(listener, &receiver, NULL));
  }
  CHECK(NET.closeListen(listener));

  char source[64] = "over the lane that the tokens name", target[64] = "";
  void *sourceHandle, *targetHandle;
  CHECK(NET.regMr(sender, source, sizeof source, HOST_MEMORY, &sourceHandle));
  CHECK(NET.regMr(receiver, target, sizeof target, HOST_MEMORY, &targetHandle));

  CHECK(ncclIbCastSetSchedParms(sender, true, true, false, 65536));
  CHECK(ncclIbCastSetTokens(sender, (int[]){3, 1}, 2));
  show("set", sender);

  void *data = target, *send = NULL, *receive = NULL;
  int size = sizeof target, tag = 7, sent = 0, received = 0;
  CHECK(NET.irecv(receiver, 1, &data, &size, &tag, &targetHandle, &receive));
  for (; !sent || !received; sched_yield()) {
    if (!send) CHECK(NET.isend(sender, source, sizeof source, tag, sourceHandle, &send));
    if (send && !sent) CHECK(NET.test(send, &sent, NULL));
    if (!received) CHECK(NET.test(receive, &received, NULL));
  }
  CHECK(memcmp(source, target, sizeof source));
  show("sent", sender);

  CHECK(NET.deregMr(sender, sourceHandle));
  CHECK(NET.deregMr(receiver, targetHandle));
  CHECK(NET.closeSend(sender));
  CHECK(NET.closeRecv(receiver));
  return 0;
}
