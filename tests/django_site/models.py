from django.db import models


class Row(models.Model):
    n = models.IntegerField(default=0)

    class Meta:
        abstract = True


class Tenant(Row):
    pass


class Label(Row):
    code = models.CharField(primary_key=True, max_length=20)


class Project(Row):
    tenant = models.ForeignKey(Tenant, models.CASCADE)


class Task(Row):
    tenant = models.ForeignKey(Tenant, models.CASCADE)
    project = models.ForeignKey(Project, models.SET_NULL, null=True)
    labels = models.ManyToManyField(Label)


class Bug(Task):
    severity = models.IntegerField(default=0)


class OpenTask(Task):
    class Meta:
        proxy = True


class Note(Row):
    id = models.UUIDField(primary_key=True)
    task = models.ForeignKey(Task, models.CASCADE)


MODELS = [Tenant, Label, Project, Task, Bug, Note]
