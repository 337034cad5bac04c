// Loads the libpython that it is given, and twice starts it, runs a function in it and ends it.
#include <dlfcn.h>
#include <stdio.h>

typedef void Action(void);
typedef int Run(const char *);

static void run_script(void *python, const char *name) {
    char script[200];
    snprintf(script, sizeof script,
             "def %s():\n    return [bytes(200) for _ in range(40000)]\nkept = %s()", name, name);
    ((Action *)dlsym(python, "Py_Initialize"))();
    ((Run *)dlsym(python, "PyRun_SimpleString"))(script);
    ((Action *)dlsym(python, "Py_Finalize"))();
}

int main(int count, char **arguments) {
    void *python = count > 1 ? dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL) : NULL;
    if (!python) return 1;
    run_script(python, "first_life");
    run_script(python, "second_life");
    dlclose(python);
    return puts("unloaded") < 0;
}
