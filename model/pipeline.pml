/* One work item of run_pipeline in ffi/sched/pipeline.cuh, over ffi/comm/steps.cuh, on two ranks.
 * Each has a control warp. The first has two workers and the second one. direct.pml covers what
 * comes before and after. Each NO_... flag removes a guard; see docs/protocol.md. */

#define RANKS 2
#define CALLS 2
#include "common.pml"

#define STEPS 4
#define LAG(rank) (CALLS - epochs[rank]) /* 1 in the first call, and 0 in the second. */
#define FAILED 255

#define WORKERS(rank) (2 - (rank))
#define FIRST(rank) (2 * (rank)) /* A rank's first and last workers. */
#define LAST(rank) (1 + (rank))

/* The ring of notes is as short as it may be: the longest lag plus the most workers. The control
 * warp adds nothing to that, because it draws no turn until every step has been signalled. */
#ifdef NO_FULL_WINDOW
#define WINDOW 2
#else
#define WINDOW 3
#endif

/* Each block's shared memory. A note holds its step's number plus one, so that zero is empty. */
byte notes[RANKS * WINDOW];
bool is_working[3];
byte ready[RANKS], drawn[RANKS], epochs[RANKS];
#define NOTE(rank, step) notes[(rank) * WINDOW + (step) % WINDOW]
#define IS_NOTED(step) (NOTE(me, step) == (step) + 1)

/* A bit for each step. Peers see a write only after the fence before a flag that counts it. The
 * first flag also covers the placement. */
byte written[RANKS], visible[RANKS];
#define IS_VISIBLE(rank, step) (visible[rank] >> (step) & 1)
#define HAVE_VISIBLE(step) (IS_VISIBLE(0, step) && IS_VISIBLE(1, step))

/* A step's flag is one flagged word: `flag_steps` beside `flag_epoch`. */
byte flag_epoch[RANKS], flag_steps[RANKS];
byte handshake[RANKS], finished[RANKS], aborted[RANKS];
#define epoch epochs[me]
#define PEER (1 - me)
#ifdef NO_RUNNING_FLAGS
#define STEPS_OF(rank) flag_steps[rank]
#else
#define STEPS_OF(rank) (flag_epoch[rank] < epoch -> 0 : flag_steps[rank])
#endif
#define SEEN (STEPS_OF(0) < STEPS_OF(1) -> STEPS_OF(0) : STEPS_OF(1))

#ifdef NO_SLOWEST_WORKER
#define MAY_SIGNAL (IS_NOTED(sent) || IS_NOTED(sent + 1))
#else
#define MAY_SIGNAL IS_NOTED(sent)
#endif

/* A rank's own flag is among those that make a step ready. So there is nothing to poll for until it
 * has sent more than is ready, and once all steps are ready it has sent its last. */
#define HAS_NEWS (sent != ready[me] && SEEN > ready[me])
#ifdef NO_LAST_REPORT
#define HAS_RELAYED_ALL (STEPS_OF(PEER) == STEPS)
#else
#define HAS_RELAYED_ALL (ready[me] == STEPS)
#endif

#define HAS_ABORTED(peer) (aborted[peer] != 0 && aborted[peer] <= epoch)
#define may_fail() if :: skip :: goto failed fi
#define WORKERS_HAVE_ENDED (!is_working[FIRST(me)] && !is_working[LAST(me)])

#define HAS_TURN(rank) (turn < STEPS + LAG(rank))
#define PRODUCES (turn < STEPS)
#define CONSUMES(rank) (turn >= LAG(rank))
#define CONSUMED(rank) (turn - LAG(rank))
#define MAY_CONSUME(rank) (!CONSUMES(rank) || ready[rank] > CONSUMED(rank))
#define write_step(rank) if :: PRODUCES -> written[rank] = written[rank] | 1 << turn :: else fi
#define set_produced(rank) if :: PRODUCES -> NOTE(rank, turn) = turn + 1 :: else fi

/* In each turn a warp produces one step, and then consumes an earlier one. */
inline produce(rank) {
  write_step(rank);
#ifndef NO_EARLY_REPORT
  set_produced(rank);
#endif
#ifdef NO_PLACEMENT_WAIT
  require(!CONSUMES(rank) || HAVE_VISIBLE(0), stale_read);
#endif
}

/* Consuming reads the peer's placement and rows, which must stay as they are from its start to its end.
 * What a warp fetches before it waits is left out, because only an earlier kernel writes that. */
inline consume_and_draw(rank) {
  atomic {
#ifndef NO_STEP_WAIT
    MAY_CONSUME(rank);
#endif
    if
    :: CONSUMES(rank) && ready[rank] == FAILED -> break
    :: else
    fi;
#ifdef NO_EARLY_REPORT
    set_produced(rank);
#endif
    require(!CONSUMES(rank) || (HAVE_VISIBLE(0) && HAVE_VISIBLE(CONSUMED(rank))), stale_read)
  };
  atomic {
    require(!CONSUMES(rank) || HAVE_VISIBLE(CONSUMED(rank)), stale_read);
    turn = drawn[rank]; drawn[rank]++
  }
}

/* It has turn 0, and relays between the two halves of that turn. Then it draws turns as a worker
 * does, but those produce nothing, since every step is ready by then. */
active [RANKS] proctype control_warp() {
  byte sent, turn;
next_call:
  skip; /* Otherwise the jump here would join two atomic blocks. */
  atomic { epoch++; written[me] = 0; visible[me] = 0; handshake[me] = epoch };
  atomic {
    await(handshake[PEER] >= epoch);
    NOTE(me, 0) = 0; NOTE(me, 1) = 0; NOTE(me, 2) = 0; ready[me] = 0; drawn[me] = 1 + WORKERS(me);
    is_working[FIRST(me)] = true; is_working[LAST(me)] = true
  };
  atomic { write_step(me); set_produced(me) };
#ifdef NO_RELAY_FIRST
  MAY_CONSUME(me);
#endif
  do
  :: atomic {
      !HAS_RELAYED_ALL;
      may_fail();
      if
      :: MAY_SIGNAL ->
        do
        :: MAY_SIGNAL -> sent++
        :: else -> break
        od;
#ifndef NO_STEP_RELEASE
        visible[me] = written[me] & ((1 << sent) - 1);
#endif
        flag_epoch[me] = epoch; flag_steps[me] = sent
      :: HAS_NEWS -> ready[me] = SEEN
      :: GROUP_HAS_FAILED -> goto failed
      fi
    }
  :: HAS_RELAYED_ALL -> break
  od;
  do
  :: HAS_TURN(me) -> consume_and_draw(me)
  :: else -> break
  od;
  atomic { WORKERS_HAVE_ENDED; sent = 0; turn = 0; finished[me] = epoch };
  atomic {
    await(finished[PEER] >= epoch);
    if
    :: epoch < CALLS -> goto next_call
    :: else -> goto done
    fi
  };
failed:
#ifndef NO_WAKING
  ready[me] = FAILED;
#endif
  sent = 0;
  atomic { WORKERS_HAVE_ENDED; aborted[me] = epoch };
done:
  skip
}

#define worker (_pid - RANKS)
#define own (worker / 2)

active [3] proctype worker_warp() {
  byte turn;
end:
  do
  :: atomic { is_working[worker]; turn = 1 + worker - FIRST(own) };
    do
    :: atomic { HAS_TURN(own); produce(own) }; consume_and_draw(own)
    :: !HAS_TURN(own) -> break
    od;
    atomic { turn = 0; is_working[worker] = false }
  od
}
