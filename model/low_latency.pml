/* The calls of ffi/algos/low_latency/, over ffi/comm/cells.cuh. A rank is one block that takes two
 * work items in turn, which is the worst case for deadlocks. Each item sends one message of two
 * lines. Each NO_... flag removes a guard; see docs/protocol.md. */

#include "common.pml"

#ifdef NO_PARITY
#define PARITY 0
#else
#define PARITY (epoch % 2)
#endif

/* ANSWER is a combine by expert, which sends its messages only once it has the headers. In a
 * PER_RANK combine, an item may need the message of an earlier item instead of its own. */
mtype = { DISPATCH, ANSWER, PER_RANK };
mtype kind;
byte begun;

/* Under sparse traffic a rank needs no rows from its right, which may still send some that are
 * dropped. Then only the headers keep the ranks together. */
bool is_dense;
#define SENDS_ROWS(peer) (is_dense || peer == LEFT)

/* Every word or line holds the epoch in which it was stored. */
#define WORDS 6
#define SIGNATURE 0
#define BODY 1
#define LINE(item, line) (2 + 2 * (item) + line)
byte words[RANKS * 2 * WORDS];
#define AT(writer, index) (((writer) * 2 + PARITY) * WORDS + (index))
#define HAS(peer, index) (words[AT(peer, index)] >= epoch)
#define IS_CURRENT(peer, index) (words[AT(peer, index)] == epoch)

/* The stores are relaxed. Those of one rank land in any order, and at any time before its kernel
 * ends. The ranks are alike, so the others' land at once. */
byte posted, posted_epoch;
#define SLOW 1

inline send_pair(first) {
  if
  :: me == SLOW -> posted = posted | 3 << first; posted_epoch = epoch
  :: else -> words[AT(me, first)] = epoch; words[AT(me, first + 1)] = epoch
  fi
}

byte aborted[RANKS];
#define HAS_ABORTED(peer) (aborted[peer] != 0 && aborted[peer] <= epoch)
/* Here a failure only stops a rank, so one that starts it is enough. */
#define may_fail() if :: skip :: me == VICTIM -> goto failed :: me == VICTIM -> goto died fi

#ifdef NO_ALL_HEADERS
#define NEEDS_HEADER(peer) SENDS_ROWS(peer)
#else
#define NEEDS_HEADER(peer) true
#endif
#ifdef NO_WORD_CHECK
#define HAS_HEADER(peer) (!NEEDS_HEADER(peer) || HAS(peer, SIGNATURE))
#else
#define HAS_HEADER(peer) (!NEEDS_HEADER(peer) || (HAS(peer, SIGNATURE) && HAS(peer, BODY)))
#endif
#define HAS_THIS_HEADER(peer) \
  (!NEEDS_HEADER(peer) || (IS_CURRENT(peer, SIGNATURE) && IS_CURRENT(peer, BODY)))

#ifdef NO_POSITION_CHECK
#define AWAITED (call == PER_RANK -> 1 : item)
#else
#define AWAITED (call == PER_RANK -> 0 : item)
#endif
#ifdef NO_LINE_CHECK
#define HAS_MESSAGE(peer) (!SENDS_ROWS(peer) || HAS(peer, LINE(AWAITED, 1)))
#else
#define HAS_MESSAGE(peer) \
  (!SENDS_ROWS(peer) || (HAS(peer, LINE(AWAITED, 0)) && HAS(peer, LINE(AWAITED, 1))))
#endif
#define HAS_THIS_MESSAGE(peer) \
  (!SENDS_ROWS(peer) || (IS_CURRENT(peer, LINE(AWAITED, 0)) && IS_CURRENT(peer, LINE(AWAITED, 1))))

/* The first to begin a call picks its kind. */
inline begin_call() {
  if
  :: begun == 0 ->
    if
    :: is_dense = true
    :: skip
    fi
  :: else
  fi;
  if
  :: begun < epoch ->
    begun = epoch;
    if
    :: kind = DISPATCH
    :: kind = ANSWER
    :: kind = PER_RANK
    fi
  :: else
  fi;
  call = kind
}

active [RANKS] proctype rank() {
  byte epoch = 1, item;
  mtype call;
next_item:
  skip; /* Otherwise the jump here would join two atomic blocks. */
  atomic {
    if
    :: item == 0 -> begin_call(); may_fail(); send_pair(SIGNATURE)
    :: else
    fi;
    if
    :: call != ANSWER -> send_pair(LINE(item, 0))
    :: else
    fi
  };
  atomic {
    await(BOTH(HAS_HEADER));
    require(BOTH(HAS_THIS_HEADER), stale_read);
    if
    :: call == ANSWER -> send_pair(LINE(item, 0))
    :: else
    fi
  };
  atomic {
    await(BOTH(HAS_MESSAGE));
    require(BOTH(HAS_THIS_MESSAGE), stale_read);
    item++
  };
  atomic {
    if
    :: item < 2 -> goto next_item
    :: item == 2 && (me != SLOW || posted == 0) ->
      item = 0; call = 0; epoch++;
      if
      :: epoch <= CALLS -> goto next_item
      :: else -> goto done
      fi
    fi
  };
failed:
  atomic { aborted[me] = epoch; epoch = 0; item = 0; call = 0; goto done };
died:
  atomic { dead[me] = true; epoch = 0; item = 0; call = 0 };
done:
  skip
}

#define epoch posted_epoch
#define land(index) \
  d_step { posted >> index & 1; posted = posted ^ 1 << index; words[AT(SLOW, index)] = epoch }

active proctype link() {
end:
  do
  :: land(0)
  :: land(1)
  :: land(2)
  :: land(3)
  :: land(4)
  :: land(5)
  od
}
