/* The fused calls of ffi/algos/fused on two ranks, over ffi/comm/row_windows.cuh. A call is a fetch
 * whose matmul comes second, or a matmul whose sums are sent second. direct.pml covers the fences
 * of the handshake and of giving up. Each NO_... flag removes a guard; see docs/protocol.md. */

#define RANKS 2
#define CALLS 2
#include "common.pml"

/* Every kind of process has one instance for each rank, and the exchanges come first. */
#define own (_pid % RANKS)
#define PEER (1 - own)

mtype = { FETCH, SUMS };
mtype kinds[RANKS];
byte epochs[RANKS];
#define kind kinds[own]
#define epoch epochs[own]

/* What is running on each GPU, and whether the first kernel has allowed the second to start. */
bool exchanges[RANKS], pulls[RANKS], multiplies[RANKS], relays[RANKS], allows_next[RANKS];

/* Sets of windows. A token may have a row in each, and is then fetched with the first and summed
 * with the second. The second's rows are in a spare slot, whose weights have a count too. */
#define FIRST 1
#define SECOND 2
#define WINDOWS (FIRST | SECOND)
#define WEIGHTS 4
#define UP_TO(window) (2 * (window) - 1)
#define HAS(set, part) (((set) & (part)) == (part))

/* Warps and blocks draw their work in order, but any of them may be the quickest. */
#define pick(window, left) \
  if :: left & FIRST -> window = FIRST :: left & SECOND -> window = SECOND fi; left = left & ~window

/* The counts that are full, and the notes in the matmul's shared memory that wait for its relay. */
byte counts[RANKS], notes[RANKS];
bool has_noted_all[RANKS];
#ifdef NO_EARLIER_WINDOWS
#define IS_COMPLETE(window) HAS(counts[own], window)
#else
#define IS_COMPLETE(window) HAS(counts[own], UP_TO(window))
#endif

/* The parts of XLA's buffers that hold this call's data. TMA has a view of its own of the borrowed
 * matrices, of which the matmul needs one, and a later kernel the other. */
#define NEEDED 1
#define LATER 2
byte arrived[RANKS], borrowed[RANKS], borrowed_for_tma[RANKS], terms[RANKS], staged[RANKS];
byte holder[RANKS]; /* The call that a rank's buffers belong to, or 0 while XLA reuses them. */
#define IS_HELD(rank) (holder[rank] == epoch)

/* A matmul may multiply junk, but only in a call that fails, since later calls then poison it. */
bool is_spoilt[RANKS], has_failed[RANKS];

/* The mailboxes, by writer. Every flag holds the epoch in which it was stored. */
byte handshake[RANKS], intent[RANKS], has_lent[RANKS], finished[RANKS], aborted[RANKS];
#define HAS_ABORTED(peer) (aborted[peer] != 0 && aborted[peer] <= epoch)
#define may_fail() if :: skip :: goto failed fi
#ifdef NO_RUNNING_FLAGS
#define PEER_HAS_LENT (has_lent[PEER] != 0)
#else
#define PEER_HAS_LENT (has_lent[PEER] >= epoch)
#endif
#define PEER_IS_HARMLESS (intent[PEER] < epoch || finished[PEER] >= epoch || aborted[PEER] != 0)

#define store_on_peer(buffer, part) \
  require(IS_HELD(PEER), write_after_abort); buffer[PEER] = buffer[PEER] | part

/* Once a group has failed, its calls only poison. */
inline shake_hands() {
  atomic {
    exchanges[own];
    if
    :: has_failed[own] -> goto poison
    :: else -> handshake[own] = epoch
    fi
  };
  atomic {
    intent[own] = epoch;
    if
    :: HAS_ABORTED(PEER) -> goto failed
    :: else
    fi
  };
  atomic {
    await(handshake[PEER] >= epoch);
    allows_next[own] = true;
    pulls[own] = (kind == FETCH)
  }
}

/* An item that lends, and then the control warp of the last item, as one block would run them. */
inline fetch() {
  atomic {
    kind == FETCH;
#ifdef NO_LENDING_FIRST
    await(PEER_HAS_LENT);
#endif
    store_on_peer(borrowed, NEEDED)
  };
  has_lent[own] = epoch;
  atomic { store_on_peer(borrowed, LATER) };
  atomic {
#ifndef NO_LENT_WAIT
    await(PEER_HAS_LENT);
#endif
    counts[own] = counts[own] | WEIGHTS
  };
  atomic { !pulls[own]; finished[own] = epoch };
  atomic { await(finished[PEER] >= epoch) }
}

inline send_sums() {
  atomic { kind == SUMS; left = WINDOWS };
  do
  :: atomic {
      left != 0;
      pick(window, left);
#ifndef NO_TERMS_WAIT
      await(IS_COMPLETE(window));
#endif
      require(HAS(terms[own], UP_TO(window)), stale_read)
    };
    atomic { store_on_peer(staged, window); window = 0 }
  :: atomic { left == 0; finished[own] = epoch }; break
  od;
  atomic {
#ifndef NO_BARRIER
    await(finished[PEER] >= epoch);
#endif
    require(staged[own] == WINDOWS, stale_read)
  }
}

active [RANKS] proctype exchange() {
  byte window, left;
end:
  shake_hands();
  if
  :: fetch()
  :: send_sums()
  fi;
  goto leave;
failed:
  skip; /* Otherwise the jump here would join two atomic blocks. */
  atomic { !pulls[own]; window = 0; left = 0; has_failed[own] = true; aborted[own] = epoch };
#ifndef NO_WRITER_WAIT
  PEER_IS_HARMLESS;
#endif
poison:
  skip;
#ifndef NO_WAKING
  counts[own] = (kind == FETCH -> WINDOWS | WEIGHTS : counts[own]);
#endif
leave:
  skip;
  atomic {
#ifndef NO_WAIT_FOR_MATMUL
    kind == FETCH || !multiplies[own];
#endif
    exchanges[own] = false
  };
  goto end
}

/* The warps that pull tokens wait for nothing. They are never late readers, because their rank also
 * writes, and so a peer that aborts waits for it. */
active [RANKS] proctype puller() {
  byte window, left;
end:
  do
  :: atomic { pulls[own]; left = WINDOWS };
    do
    :: atomic {
        left != 0;
        pick(window, left);
        arrived[own] = arrived[own] | (IS_HELD(PEER) -> window : 0)
      };
      atomic { counts[own] = counts[own] | window; window = 0 }
    :: atomic { left == 0; pulls[own] = false }; break
    od
  od
}

inline multiply_fetched() {
#ifndef NO_ROWS_WAIT
  IS_COMPLETE(window);
#endif
  if
  :: window == SECOND ->
#ifndef NO_WEIGHTS_WAIT
    HAS(counts[own], WEIGHTS);
#endif
#ifndef NO_PROXY_FENCE
    borrowed_for_tma[own] = borrowed[own];
#endif
    is_spoilt[own] = is_spoilt[own] || !HAS(borrowed_for_tma[own], NEEDED)
  :: else
  fi;
  is_spoilt[own] = is_spoilt[own] || !HAS(arrived[own], UP_TO(window))
}

/* A store by TMA lands as late as it may: when its warp waits for it, or when the kernel ends. */
inline complete_stores() {
  require(in_flight == 0 || IS_HELD(own), write_after_abort);
  terms[own] = terms[own] | in_flight;
  in_flight = 0
}

/* It has a tile for each window. */
active [RANKS] proctype matmul() {
  byte window, left, in_flight;
end:
  do
  :: atomic { multiplies[own]; left = WINDOWS; relays[own] = (kind == SUMS) };
    do
    :: atomic { left != 0 && kind == FETCH; pick(window, left); multiply_fetched(); window = 0 }
    :: atomic {
        left != 0 && kind == SUMS;
        pick(window, left);
        in_flight = in_flight | window;
#ifndef NO_STORE_WAIT
        complete_stores();
#endif
        notes[own] = notes[own] | window;
        window = 0
      }
    :: atomic { left == 0; has_noted_all[own] = relays[own] }; break
    od;
    atomic {
      !relays[own];
#ifndef NO_WAIT_FOR_EXCHANGE
      kind == SUMS || !exchanges[own];
#endif
      complete_stores();
      multiplies[own] = false
    }
  od
}

/* Each note has a lane of its own, so a pass may see the warps' end and miss their last rows. */
#define pass_notes_on() counts[own] = counts[own] | notes[own]; notes[own] = 0
active [RANKS] proctype relay() {
end:
  do
  :: atomic { relays[own]; allows_next[own] = true };
    do
    :: atomic { notes[own] != 0 || has_noted_all[own]; pass_notes_on() };
      if
      :: has_noted_all[own] -> break
      :: else
      fi
    od;
    atomic {
#ifndef NO_LAST_PASS
      pass_notes_on();
#endif
      has_noted_all[own] = false; relays[own] = false
    }
  od
}

#define IS_FIRST_RUNNING (kind == FETCH -> exchanges[own] : multiplies[own])
#define IS_SECOND_RUNNING (kind == FETCH -> multiplies[own] : exchanges[own])

/* The first to begin a call picks its kind. A rank that has failed no longer talks to its peer, so
 * their kinds need not agree. */
inline begin_call() {
  epoch++;
  if
  :: epochs[PEER] == epoch && !has_failed[own] -> kind = kinds[PEER]
  :: else -> if :: kind = FETCH :: kind = SUMS fi
  fi;
  holder[own] = epoch;
#ifndef NO_CLEARING
  counts[own] = 0;
#endif
  exchanges[own] = (kind == FETCH); multiplies[own] = (kind == SUMS)
}

/* Whether the kernels overlap is decided before they start, because an overlap that stayed on offer
 * would hide a first kernel that waits for the second. What follows waits only for the second. */
active [RANKS] proctype stream() {
  bool overlaps;
  do
  :: atomic { epoch < CALLS; begin_call(); if :: overlaps = true :: skip fi };
    atomic {
      (overlaps && allows_next[own]) || !IS_FIRST_RUNNING;
      overlaps = false;
      if
      :: kind == FETCH -> multiplies[own] = true
      :: else -> exchanges[own] = true
      fi
    };
    atomic {
      !IS_SECOND_RUNNING;
      require(has_failed[own] || (!is_spoilt[own] && (kind == SUMS || HAS(borrowed[own], LATER))),
              stale_read);
      holder[own] = 0; allows_next[own] = false; is_spoilt[own] = false;
      arrived[own] = 0; borrowed[own] = 0; borrowed_for_tma[own] = 0;
      terms[own] = 0; staged[own] = 0
    }
  :: epoch == CALLS -> break
  od
}
