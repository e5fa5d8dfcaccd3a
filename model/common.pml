/* What both models share. Each defines HAS_QUIT(peer) and may_fail(), and has the labels `failed`
 * and `died`. An atomic block is one access that peers can see, with the local work around it. */

#define RANKS 3
#define CALLS 3
#define me _pid
#define LEFT ((me + 2) % RANKS)
#define RIGHT ((me + 1) % RANKS)
#define PAIRS (RANKS * (RANKS - 1))
#define PAIR(writer, reader) (2 * (writer) + ((reader) == ((writer) + 1) % RANKS))
#define BOTH(holds) (holds(LEFT) && holds(RIGHT))
#define EITHER(holds) (holds(LEFT) || holds(RIGHT))

/* These stay false. They put a name into the message of a failed assertion. */
bool stale_read, write_after_withdrawal, overwritten_unread;
#define require(condition, fault) assert(fault || (condition))

/* Any wait may time out. That is decided before it begins, because a timeout that stayed on offer
 * would hide every deadlock. After that, only a peer's `quit` or death can cut the wait short. */
#define await(condition) may_fail(); if :: condition :: IS_HOPELESS -> goto failed fi

#ifdef NO_ADOPTION
#define IS_HOPELESS EITHER(IS_DEAD)
#else
#define IS_HOPELESS (EITHER(IS_DEAD) || EITHER(HAS_QUIT))
#endif

bool dead[RANKS];
#define IS_DEAD(peer) dead[peer]
#define VICTIM 0 /* The ranks are alike, so it is enough that this one can die. */
#define may_die() if :: skip :: me == VICTIM -> goto died fi
