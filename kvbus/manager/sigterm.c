/* Bounds how long a process outlives SIGTERM.
 *
 * Python runs its signal handlers on the main thread, between bytecodes. If that thread is stuck in
 * C, as in a collective that hangs, kvbus's handler would only keep the process from ending. So this
 * one runs first. It restores the default action, and starts a timer that sends SIGTERM again.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <signal.h>
#include <time.h>
#include <unistd.h>

static struct sigaction pythons;
static timer_t timer;
static pid_t timer_owner; /* a forked child inherits no timer */
static volatile sig_atomic_t grace_s, running;

static void start_timer(void) {
    struct itimerspec when = {.it_value.tv_sec = grace_s};
    running = 1;
    timer_settime(timer, 0, &when, NULL);
}

static void on_sigterm(int number) {
    signal(number, SIG_DFL);
    if (grace_s == 0 || timer_owner != getpid()) {
        raise(number);
    } else {
        start_timer();
        pythons.sa_handler(number);
    }
}

/* A handler that came later, such as faulthandler's, may itself call `on_sigterm`. */
static int is_pythons(const struct sigaction *action) {
    if (pythons.sa_handler) return action->sa_handler == pythons.sa_handler;
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
           !(action->sa_flags & SA_SIGINFO);
}

static PyObject *bound(PyObject *module, PyObject *seconds) {
    (void)module;
    long wanted = PyLong_AsLong(seconds);
    if (wanted == -1 && PyErr_Occurred()) return NULL;
    if (timer_owner != getpid()) {
        struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
        if (timer_create(CLOCK_MONOTONIC, &event, &timer)) return PyErr_SetFromErrno(PyExc_OSError);
        timer_owner = getpid(), running = 0;
    }
    grace_s = wanted;
    struct sigaction action;
    sigaction(SIGTERM, NULL, &action);
    if (running) {
        if (wanted) start_timer();
    } else if (is_pythons(&action)) {
        pythons = action;
        action.sa_handler = on_sigterm;
        sigaction(SIGTERM, &action, NULL);
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"bound", bound, METH_O, "End the process so many seconds after SIGTERM, or from now if it has come."},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_sigterm", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__sigterm(void) { return PyModule_Create(&definition); }
