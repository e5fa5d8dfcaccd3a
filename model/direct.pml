/* Scheduler::run in ffi/sched/scheduler.cuh, as `direct` uses it. A rank is one block with one
 * work item. Each NO_... flag removes a guard; see docs/protocol.md. */

#include "common.pml"

#ifdef NO_PARITY
#define PARITY 0
#else
#define PARITY (epoch % 2)
#endif

/* PUSH writes to peers, and sends its handshake before it declares those writes. PIPELINE sends it
 * afterwards, and then its counts, which have flags of their own. It is one step of pipeline.pml:
 * it writes, sets the step's flag, and reads once it has the peers' flags. PULL only reads, and
 * sends its handshake at the start. TWO_SIDED is a low-latency call or a dispatch through FIFOs,
 * which use the same mailboxes but end in no barrier. Only after such a call can a handshake
 * overtake an unread one. A combine that stages sums has no kind of its own: it opens like PUSH,
 * and goes on like PIPELINE. */
mtype = { PUSH, PIPELINE, PULL, TWO_SIDED };
mtype kind;
#define WRITES (call == PUSH || call == PIPELINE)
#define READS (call == PIPELINE || call == PULL)
#define HAS_MORE_TO_DO (call == PIPELINE && !consumes)

/* Every word holds the epoch in which it was stored. */
byte word[2 * RANKS + PAIRS];
#define HANDSHAKE(rank) (rank) /* The flag of a writer's handshake. */
#define INTENT(rank) (RANKS + rank)
#define ABORTED(rank, reader) (2 * RANKS + PAIR(rank, reader))

/* Stores to `word` wait here, so a rank's later loads can pass them unless it fences. They stay in
 * order, so each is still a release. */
chan posted[RANKS] = [4] of { byte, byte };
#define fence_sc() empty(posted[me])

/* The rest of the mailboxes, by writer. */
typedef Mailbox { byte words[2]; byte counts[2]; byte steps; byte progress };
Mailbox from[RANKS];

byte lent[RANKS];    /* The call that a rank's buffers belong to, or 0 while XLA reuses them. */
byte written[RANKS]; /* How many peers have stored their rows there. */
byte begun;          /* The latest call that any rank has begun. */

#define HAS_ABORTED(peer) (word[ABORTED(peer, me)] != 0 && word[ABORTED(peer, me)] <= epoch)
#define HAS_HANDSHAKE(peer) (word[HANDSHAKE(peer)] >= epoch)
#define HAS_WORDS(peer) (from[peer].words[PARITY] >= epoch)
#define HAS_THESE_WORDS(peer) (from[peer].words[PARITY] == epoch)
#define HAS_COUNTS(peer) (from[peer].counts[PARITY] >= epoch)
#define HAS_THESE_COUNTS(peer) (from[peer].counts[PARITY] == epoch)
#define HAS_PRODUCED(peer) (from[peer].steps >= epoch)
#define HAS_FINISHED(peer) (from[peer].progress >= epoch)
#define IS_LENT(peer) (lent[peer] == epoch)
#define IS_FILLED(peer) (written[peer] == RANKS - 1)

#define may_fail() if :: skip :: goto failed :: me == VICTIM -> goto died fi

/* The first to begin a call picks its kind. No rank can be two calls behind. */
inline begin_call() {
  if
  :: begun < epoch ->
    begun = epoch;
    if
    :: kind = TWO_SIDED
    :: kind = PUSH
    :: kind = PIPELINE
    :: kind = PULL
    fi
  :: else
  fi;
  call = kind;
  lent[me] = epoch
}

inline send_handshake() {
  atomic {
    begin_call();
    if /* A rank that fails over its arguments or its mesh, or that closes, has shared nothing. */
    :: skip
    :: call = PULL; goto failed
    :: me == VICTIM -> goto died
    fi;
    from[me].words[PARITY] = epoch;
    if
    :: call == PULL -> goto sent
    :: call == PUSH -> from[me].counts[PARITY] = epoch; posted[me]!HANDSHAKE(me), epoch
    :: else
    fi;
    posted[me]!INTENT(me), epoch
  };
  atomic {
#ifndef NO_INTENT_FENCE
    fence_sc();
#endif
    may_die();
    if
    :: call == PIPELINE -> posted[me]!HANDSHAKE(me), epoch
    :: call == TWO_SIDED ->
      from[me].counts[PARITY] = epoch; /* As late as they can land. */
      posted[me]!HANDSHAKE(me), epoch
    :: else
    fi
  }
}

inline check_aborted() {
  if
  :: EITHER(HAS_ABORTED) -> goto failed
  :: else
  fi
}

/* Once all have begun a call, older epochs are as good as none. Clearing them merges states. */
#define forget(flag) flag = (flag < epoch -> 0 : flag)
inline forget_earlier_calls() {
  forget(word[HANDSHAKE(me)]); forget(word[INTENT(me)]);
  forget(from[me].counts[0]); forget(from[me].counts[1]);
  forget(from[me].steps); forget(from[me].progress)
}

#ifdef NO_COUNTS_WAIT
#define HAS_LATE_COUNTS true
#else
#define HAS_LATE_COUNTS (call != PIPELINE || BOTH(HAS_COUNTS))
#endif

/* Counts that follow the handshake may land before it or after it, or never if their rank dies. The
 * look at `aborted` does not wait for the handshakes, so here it comes as early as it can. */
inline wait_for_handshakes() {
  atomic {
    if
    :: call == PIPELINE -> may_die(); from[me].counts[PARITY] = epoch
    :: else
    fi;
#ifndef NO_ABORT_CHECK
    if
    :: WRITES -> check_aborted()
    :: else
    fi
#endif
  };
  atomic {
#ifdef NO_HANDSHAKE_RELEASE
    await(BOTH(HAS_WORDS) && HAS_LATE_COUNTS);
#else
    await((call == PULL -> BOTH(HAS_WORDS) : BOTH(HAS_HANDSHAKE)) && HAS_LATE_COUNTS);
#endif
    require(BOTH(HAS_THESE_WORDS) && (call == PULL || BOTH(HAS_THESE_COUNTS)), stale_read);
    forget_earlier_calls();
    if
    :: call == TWO_SIDED -> goto succeeded
    :: else
    fi
  }
}

/* Reading reused memory is allowed, as long as the result is discarded. */
inline run_item() {
  atomic {
    may_die();
    if
    :: WRITES && !consumes ->
      require(BOTH(IS_LENT), write_after_abort);
      written[LEFT]++;
      written[RIGHT]++
    :: else -> is_spoilt = !(BOTH(IS_LENT) && (call == PULL || BOTH(IS_FILLED)))
    fi
  };
  atomic {
    may_die();
    if
    :: HAS_MORE_TO_DO -> from[me].steps = epoch
    :: else -> from[me].progress = epoch
    fi
  }
}

inline await_step() {
  atomic {
    HAS_MORE_TO_DO;
#ifndef NO_STEP_WAIT
    await(BOTH(HAS_PRODUCED));
#endif
    consumes = true
  }
}

/* The last check needs only this rank's own reads to be over. */
inline end_call() {
  atomic {
    !HAS_MORE_TO_DO;
#ifndef NO_LAST_CHECK
    if
    :: READS -> check_aborted()
    :: else
    fi;
#endif
#ifndef NO_FINAL_WAIT
    await(BOTH(HAS_FINISHED));
#endif
    require(!is_spoilt && (!WRITES || IS_FILLED(me)), stale_read)
  }
}

#ifdef NO_WRITER_WAIT
#define IS_HARMLESS(peer) true
#else
#define IS_HARMLESS(peer) \
  (word[INTENT(peer)] < epoch || HAS_FINISHED(peer) || word[ABORTED(peer, me)] != 0)
#endif

inline await_writer(peer) {
  atomic {
    if
    :: !WRITES || IS_HARMLESS(peer)
#ifdef NO_TRAP
    :: skip /* The grace period can end while the peer is only slow. */
#else
    :: WRITES && !IS_HARMLESS(peer) && (dead[peer] || me == VICTIM) -> goto died /* The trap. */
#endif
    fi
  }
}

inline abort_call() {
  atomic {
    call = (WRITES -> PUSH : PULL); consumes = false; is_spoilt = false; /* This merges states. */
    posted[me]!ABORTED(me, LEFT), epoch;
    posted[me]!ABORTED(me, RIGHT), epoch
  };
#ifndef NO_ABORT_FENCE
  fence_sc();
#endif
  await_writer(LEFT);
  await_writer(RIGHT)
}

inline leave_call() { call = 0; consumes = false; is_spoilt = false }
inline reuse_buffers() { lent[me] = 0; written[me] = 0 }

active [RANKS] proctype rank() {
  byte epoch = 1;
  mtype call;
  bit consumes, is_spoilt;
  /* A jump into an atomic block joins it to the last, unless a `skip` lies between. That hides
   * nothing at other labels: the earliest reuse is the worst, and `aborted` can land any time. */
next_call:
  skip;
  send_handshake();
sent:
  skip;
  wait_for_handshakes();
  do
  :: run_item();
    if
    :: await_step()
    :: end_call(); break
    fi
  od;
succeeded:
  atomic {
    reuse_buffers(); leave_call(); epoch++;
    if
    :: epoch <= CALLS -> goto next_call
    :: else -> goto done
    fi
  };
failed:
  abort_call();
  atomic { reuse_buffers(); leave_call(); epoch = 0; goto done }; /* Later calls touch no peer. */
died:
  atomic { dead[me] = true; leave_call(); epoch = 0 }; /* Its buffers are never reused. */
done:
  skip
}

active proctype links() {
  byte address, value;
end:
  do
  :: d_step { posted[0]?address, value; word[address] = value; address = 0; value = 0 }
  :: d_step { posted[1]?address, value; word[address] = value; address = 0; value = 0 }
  :: d_step { posted[2]?address, value; word[address] = value; address = 0; value = 0 }
  od
}
