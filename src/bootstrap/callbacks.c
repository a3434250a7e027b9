/* Calls a team's observer and its reader of notes, without the event loop's lock. */
#include "bootstrap/control.h"

struct callbacks {
    struct team_control *control;
    struct timer timer;
    struct team_observer observer;
    void (*on_note)(struct team *team, int from, const void *note, size_t size);
    bool running, observer_told;
    int ticking;
    pthread_t ticker;
};

static bool observer_is_due(const struct callbacks *callbacks)
{
    return callbacks->control->team->failure && callbacks->observer.failed && !callbacks->observer_told;
}

static void run_callbacks(struct timer *timer)
{
    struct callbacks *callbacks = CONTAINER_OF(timer, struct callbacks, timer);
    struct team_control *control = callbacks->control;
    callbacks->running = true;
    for (;;) {
        __auto_type on_note = callbacks->on_note;
        struct team_observer observer = callbacks->observer;
        bool tell_observer = observer_is_due(callbacks);
        struct kept *note = on_note && !tell_observer ? gossip_next_note(control->gossip) : NULL;
        if (!tell_observer && !note)
            break;
        callbacks->observer_told |= tell_observer;
        loop_unlock();
        if (note)
            on_note(control->team, note->news.origin, note->body, note->size);
        else
            observer.failed(observer.context);
        free(note);
        loop_lock();
    }
    callbacks->running = false;
    pthread_cond_broadcast(&control->changed);
}

struct callbacks *callbacks_create(struct team_control *control)
{
    struct callbacks *callbacks = malloc(sizeof *callbacks);
    if (callbacks)
        *callbacks = (struct callbacks){control, {run_callbacks}};
    return callbacks;
}

void callbacks_schedule(struct team_control *control)
{
    struct callbacks *callbacks = control->callbacks;
    /* With nobody to call, nothing is scheduled: so not after callbacks_stop either. */
    if (control_is_served(control) && (callbacks->on_note || observer_is_due(callbacks)))
        timer_schedule(&callbacks->timer, 0);
}

static void await_callbacks(struct callbacks *callbacks)
{
    while (control_is_served(callbacks->control) && !loop_is_caller() &&
           (callbacks->running || callbacks->ticking || observer_is_due(callbacks)))
        loop_wait(&callbacks->control->changed, NEVER);
}

void callbacks_stop(struct callbacks *callbacks)
{
    callbacks->on_note = NULL;
    callbacks->observer = (struct team_observer){0};
    await_callbacks(callbacks);
    timer_cancel(&callbacks->timer);
}

void team_observe(struct team *team, const struct team_observer *observer)
{
    struct callbacks *callbacks = team->control->callbacks;
    LOOP_GUARD();
    await_callbacks(callbacks);
    callbacks->observer = observer ? *observer : (struct team_observer){0};
    callbacks->observer_told = false;
    callbacks_schedule(team->control);
}

void team_on_note(struct team *team, void (*on_note)(struct team *team, int from, const void *note, size_t size))
{
    struct team_control *control = team->control;
    LOOP_GUARD();
    control->callbacks->on_note = on_note;
    if (on_note)
        callbacks_schedule(control);
    else
        await_callbacks(control->callbacks);
}

static void tick(struct team_control *control, bool may_wait)
{
    struct callbacks *callbacks = control->callbacks;
    loop_lock();
    /* A thread must not wait for itself, as it would if a signal handler called exit() during its tick. */
    while (may_wait && callbacks->ticking && !pthread_equal(callbacks->ticker, pthread_self()) &&
           control_is_served(control))
        loop_wait(&control->changed, NEVER);
    struct team_observer observer = callbacks->observer;
    if (observer.tick && (may_wait || !callbacks->ticking)) {
        callbacks->ticking++;
        callbacks->ticker = pthread_self();
        loop_unlock();
        observer.tick(observer.context);
        loop_lock();
        callbacks->ticking--;
        pthread_cond_broadcast(&control->changed);
    }
    loop_unlock();
}

void team_tick(struct team *team)
{
    tick(team->control, true);
}

void team_tick_unless_ticking(struct team *team)
{
    tick(team->control, false);
}
