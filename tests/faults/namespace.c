#include "faults/namespace.h"
#include "harness/harness.h"
#include <sched.h>
#include <sys/wait.h>

static void run_program(char *const arguments[])
{
    int status = 1;
    pid_t child = fork();
    if (child == 0) {
        execvp(arguments[0], arguments);
        _exit(1);
    }
    REQUIRE(NULL, waitpid(child, &status, 0) == child && status == 0, "%s %s failed", arguments[0], arguments[1]);
}

static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    REQUIRE(NULL, file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s: %m", path);
}

bool namespace_enter(void)
{
    char user[32], path[4096];
    snprintf(user, sizeof user, "0 %d 1", geteuid());
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0)
        return false;
    write_file("/proc/self/uid_map", user);
    snprintf(path, sizeof path, "%s:/usr/sbin:/sbin", getenv("PATH") ?: "/usr/bin");
    setenv("PATH", path, 1);
    run_program((char *[]){"ip", "link", "set", "lo", "up", NULL});
    return true;
}

void namespace_cut(void)
{
    run_program(
        (char *[]){"nft", "table inet cut { chain in { type filter hook input priority 0; policy drop; }; }", NULL});
}

void namespace_mend(void)
{
    run_program((char *[]){"nft", "flush ruleset", NULL});
}
