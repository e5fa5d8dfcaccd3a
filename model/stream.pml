/* One channel of the FIFO pipeline: Pipeline::run in ffi/algos/stream/pipeline.cuh, over
 * ffi/comm/channel.cuh. Each NO_... flag removes a guard; see docs/protocol.md. */

#include "common.pml"

#define DEPTH 3
/* One batch is long enough to need credits, and the third reuses the first one's header. */
#define BATCHES 3
#define BATCH_STEPS (batch == 0 -> 5 : 1)
#define STEPS 7

#ifdef NO_PARITY
#define PARITY 0
#else
#define PARITY (epoch % 2)
#endif

#ifdef NO_SECOND_HEADER
#define HEADER headers[PARITY * 2]
#else
#define HEADER headers[PARITY * 2 + batch % 2]
#endif

/* What a message or a header says, which is different for each one. */
#define CONTENT(step) ((epoch - 1) * STEPS + step + 1)
#ifdef NO_RUNNING_FLAGS
#define FLAG(step) (step + 1)
#else
#define FLAG(step) CONTENT(step)
#endif

/* A line arrives whole. Its reader clears the content, for the assertions alone. */
typedef Line { byte flag; byte content };
typedef Fifo { Line lines[2 * DEPTH * 2]; Line headers[4] };
Fifo fifos[PAIRS];
#define INBOX(peer) fifos[PAIR(peer, me)]
#define OUTBOX(peer) fifos[PAIR(me, peer)]
#define LINE(step, line) lines[(PARITY * DEPTH + (step) % DEPTH) * 2 + line]
#define FIRST 0
#define LAST 1

byte credit[RANKS]; /* By writer, like the next. */
byte aborted[RANKS];

/* A call pushes, as a dispatch does, or answers headers, as a combine does. Under sparse traffic
 * a rank hears little from its right, so the ranks drift apart. */
bool next_pushes, is_dense;
byte begun;
#define MOVES(writer, reader, step) \
  (is_dense || (reader == (writer + 1) % RANKS -> (step) != 2 : (step) == 3))

/* Here a failure only stops a rank, so one that starts it is enough. */
#define may_fail() if :: skip :: me == VICTIM -> goto failed :: me == VICTIM -> goto died fi

#define SENT (step + turn)
#define RECEIVED (step + turn - 1)

#define HAS_ABORTED(peer) (aborted[peer] != 0 && aborted[peer] <= epoch)
#define HAS_HEADER(peer) (INBOX(peer).HEADER.flag >= FLAG(batch))
#define HAS_LINE(peer, line) \
  (!MOVES(peer, me, RECEIVED) || INBOX(peer).LINE(RECEIVED, line).flag >= FLAG(RECEIVED))
#ifdef NO_LINE_CHECK
#define HAS_MESSAGE(peer) HAS_LINE(peer, LAST)
#else
#define HAS_MESSAGE(peer) (HAS_LINE(peer, LAST) && HAS_LINE(peer, FIRST))
#endif
#ifdef NO_AT_LEAST
#define HAS_ROOM(peer) (!MOVES(me, peer, SENT) || credit[peer] == FLAG(SENT) - DEPTH)
#else
#define HAS_ROOM(peer) (!MOVES(me, peer, SENT) || credit[peer] >= FLAG(SENT) - DEPTH)
#endif

#define store(line, step) \
  require(line.content == 0, overwritten_unread); \
  line.flag = FLAG(step); line.content = CONTENT(step)
#define load(line, step) require(line.content == CONTENT(step), stale_read); line.content = 0

inline store_line(peer, line) {
  if
  :: MOVES(me, peer, SENT) -> store(OUTBOX(peer).LINE(SENT, line), SENT)
  :: else
  fi
}

inline load_message(peer) {
  if
  :: MOVES(peer, me, RECEIVED) ->
    load(INBOX(peer).LINE(RECEIVED, FIRST), RECEIVED);
    load(INBOX(peer).LINE(RECEIVED, LAST), RECEIVED)
  :: else
  fi
}

inline send_header() {
  atomic { store(OUTBOX(LEFT).HEADER, batch); store(OUTBOX(RIGHT).HEADER, batch) }
}

inline receive_headers() {
  atomic {
    await(BOTH(HAS_HEADER));
    load(INBOX(LEFT).HEADER, batch);
    load(INBOX(RIGHT).HEADER, batch)
  }
}

/* The reader polls the last line, so the worst order is for that to overtake the first. */
inline send() {
  atomic {
#ifndef NO_CREDITS
    await(SENT < DEPTH || BOTH(HAS_ROOM));
#endif
    store_line(LEFT, LAST);
    store_line(RIGHT, LAST)
  };
  atomic { store_line(LEFT, FIRST); store_line(RIGHT, FIRST) }
}

/* No later step of this call waits for the credits of its last ones. */
#define give_credit() credit[me] = (RECEIVED + DEPTH < STEPS -> FLAG(RECEIVED) : credit[me])

inline receive() {
#ifdef NO_READ_BEFORE_CREDIT
  give_credit();
#endif
  atomic { await(BOTH(HAS_MESSAGE)); load_message(LEFT); load_message(RIGHT) };
  atomic { give_credit(); turn++ }
}

/* Sending stays a step ahead of receiving. */
inline run_batch() {
  send_header();
  if
  :: !pushes -> receive_headers()
  :: else
  fi;
  send();
  turn = 1;
  do
  :: turn > BATCH_STEPS -> break
  :: else ->
    if
    :: turn < BATCH_STEPS -> send()
    :: else
    fi;
    if
    :: pushes && turn == 1 -> receive_headers()
    :: else
    fi;
    receive()
  od
}

/* The first to begin a call picks its kind. No rank can be two calls behind. */
inline begin_call() {
  atomic {
    if
    :: begun == 0 -> is_dense = true
    :: true
    fi;
    if
    :: begun < epoch -> next_pushes = true
    :: begun < epoch -> next_pushes = false
    :: else
    fi;
    begun = (begun < epoch -> epoch : begun);
    pushes = next_pushes
  }
}

active [RANKS] proctype rank() {
  byte epoch = 1, batch, step, turn;
  bool pushes;
  do
  :: epoch > CALLS -> goto done
  :: else ->
    begin_call();
    do
    :: batch < BATCHES -> run_batch(); atomic { step = step + BATCH_STEPS; turn = 0; batch++ }
    :: else -> break
    od;
    atomic { epoch++; batch = 0; step = 0 }
  od;
failed:
  /* Peers write only to the workspace, so there is nobody to wait for. */
  atomic { aborted[me] = epoch; goto done };
died:
  dead[me] = true;
done:
  skip
}
